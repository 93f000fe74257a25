// The public classes.
#include <algorithm>
#include <cstring>

#include "engine/plain_runner.h"
#include "kernels/convert.h"

namespace strop::engine {

static_assert(inner_type(DType::bfloat16) == strop::DType::bf16 &&
              inner_type(DType::boolean) == strop::DType::boolean);

Error as_public(const std::exception& error, Error::Kind otherwise) {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr)
    return {Error::Kind::memory, "out of memory"};
  const auto* refusal = dynamic_cast<const store::SystemError*>(&error);
  const bool lacks_memory = dynamic_cast<const OutOfMemory*>(&error) != nullptr ||
                            (refusal != nullptr && refusal->code == ENOMEM);
  return {lacks_memory ? Error::Kind::memory : otherwise, error.what()};
}

Tensor::Tensor(DType dtype, std::vector<int64_t> sizes, std::shared_ptr<void> data)
    : dtype_(dtype), sizes_(std::move(sizes)), data_(std::move(data)) {
  reporting(Error::Kind::input, [&] {
    require(dtype_ <= DType::boolean &&
                std::ranges::none_of(sizes_, [](int64_t size) { return size < 0; }),
            "there is no tensor of the sizes ", sizes_);
    require(
        reinterpret_cast<uintptr_t>(data_.get()) % size_of(inner_type(dtype_)) == 0 || bytes() == 0,
        "a tensor's memory is not aligned");
    bytes();
  });
}

Tensor::Tensor(DType dtype, std::vector<int64_t> sizes) : Tensor(dtype, std::move(sizes), nullptr) {
  const auto memory =
      reporting(Error::Kind::input, [&] { return std::make_shared<Memory>(bytes()); });
  std::memset(memory->data(), 0, memory->size());
  data_ = {memory, memory->data()};
}

int64_t Tensor::count() const { return product(sizes_); }
int64_t Tensor::bytes() const { return product(std::array{count(), size_of(inner_type(dtype_))}); }

Tensor Tensor::to(DType dtype) const {
  Tensor result(dtype, sizes_);
  const strop::DType from = inner_type(dtype_);
  reporting(Error::Kind::input, [&] {
    require(is_real(from) && is_real(inner_type(dtype)), "cannot convert ", from, " to ",
            inner_type(dtype));
  });
  kernels::convert({data(), 0, 1, from}, 1, count(), {result.data(), 0, 1, inner_type(dtype)});
  return result;
}

Tensor tensor_of(const Number& number) {
  Tensor tensor(std::holds_alternative<double>(number) ? DType::float64 : DType::int64, {});
  if (tensor.dtype() == DType::float64) {
    *static_cast<double*>(tensor.mutable_data()) = as_real(number);
  } else {
    *static_cast<int64_t*>(tensor.mutable_data()) = as_integer(number);
  }
  return tensor;
}

InputInfo info_of(const Interface& interface, std::span<const Variant> variants, size_t input) {
  const Value& general = *variants.back().inputs()[input]->value;
  InputInfo info{interface.inputs[input], outer_type(general.dtype())};
  for (size_t d = 0; d < general.sizes().size(); ++d) {
    const bool is_fixed = std::ranges::all_of(variants, [&](const Variant& variant) {
      return variant.inputs()[input]->value->sizes().at(d) == general.sizes()[d];
    });
    info.sizes.push_back(is_fixed ? general.sizes()[d].constant().value_or(-1) : -1);
  }
  return info;
}

void Runner::describe(const Interface& interface, std::span<const Variant> variants) {
  outputs = interface.outputs;
  for (size_t i = 0; i < interface.inputs.size(); ++i)
    inputs.push_back(info_of(interface, variants, i));
}

Model opening(FunctionRef<std::shared_ptr<const Runner>()> make) {
  return Runner::model_of(reporting(Error::Kind::file, make));
}

Model Model::open(const std::filesystem::path& path, const Options& options) {
  return opening([&] { return std::make_shared<const PlainRunner>(store::Reader(path), options); });
}

const std::vector<InputInfo>& Model::inputs() const { return runner_->inputs; }
const std::vector<std::string>& Model::outputs() const { return runner_->outputs; }

Tensors Model::run(const Tensors& inputs) const {
  return reporting(Error::Kind::input, [&] {
    const auto names = [&] {
      std::vector<std::string> all;
      std::ranges::transform(runner_->inputs, std::back_inserter(all), &InputInfo::name);
      return all;
    };
    std::vector<const Tensor*> ordered;
    for (const InputInfo& info : runner_->inputs) {
      const auto found = inputs.find(info.name);
      if (found == inputs.end())
        fail("input '", info.name, "' is missing; the inputs are ", names());
      require(found->second.data() != nullptr || found->second.count() == 0, "input '", info.name,
              "' has no memory");
      ordered.push_back(&found->second);
    }
    if (inputs.size() > ordered.size()) {
      const std::vector<std::string> known = names();
      for (const auto& entry : inputs)
        require(std::ranges::count(known, entry.first) > 0, "there is no input '", entry.first,
                "'; the inputs are ", known);
    }
    std::vector<Tensor> results = runner_->run(ordered);
    Tensors named;
    for (size_t i = 0; i < results.size(); ++i)
      named.emplace(runner_->outputs[i], std::move(results[i]));
    return named;
  });
}

}  // namespace strop::engine
