#pragma once

#include "engine/package.h"
#include "strop/engine.h"

namespace strop::engine {

constexpr strop::DType inner_type(DType dtype) { return static_cast<strop::DType>(dtype); }
constexpr DType outer_type(strop::DType dtype) { return static_cast<DType>(dtype); }

/// A tensor with no dimensions.
Tensor tensor_of(const Number& number);

/// Of one of the inputs that these programs take.
InputInfo info_of(const Interface& interface, std::span<const Variant> variants, size_t input);

/// What is behind a `Model`, with libtorch or without.
class Runner {
 public:
  virtual ~Runner() = default;
  /// Inputs and results are in the order of `inputs` and `outputs`.
  virtual std::vector<Tensor> run(std::span<const Tensor* const> inputs) const = 0;

  static Model model_of(std::shared_ptr<const Runner> runner) { return Model(std::move(runner)); }

  std::vector<InputInfo> inputs;
  std::vector<std::string> outputs;

 protected:
  void describe(const Interface& interface, std::span<const Variant> variants);
};

/// Makes a model, and turns whatever goes wrong into the public error.
Model opening(FunctionRef<std::shared_ptr<const Runner>()> make);

/// An error of the inner layers, which is of the kind `otherwise` unless memory has run out.
Error as_public(const std::exception& error, Error::Kind otherwise);

template <class Body>
decltype(auto) reporting(Error::Kind kind, const Body& body) {
  try {
    return body();
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    throw as_public(error, kind);
  }
}

}  // namespace strop::engine
