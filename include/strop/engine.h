// Runs a file from `strop.export`, without libtorch or Python. Link to strop::engine.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#define STROP_API __attribute__((visibility("default")))

namespace strop::engine {

/// All that this library throws.
class STROP_API Error : public std::runtime_error {
 public:
  enum class Kind : uint8_t {
    file,         ///< It cannot be read, is damaged, or holds no valid program.
    needs_torch,  ///< Its program has ops that only libtorch can run; see strop/torch.h.
    input,        ///< The inputs do not suit the model.
    memory,       ///< The machine has too little.
  };

  Error(Kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

enum class DType : uint8_t {
  float32,
  float64,
  float16,
  bfloat16,
  int64,
  int32,
  int16,
  int8,
  uint8,
  boolean
};

/// Elements in row-major order. Copies share them.
class STROP_API Tensor {
 public:
  /// New, and filled with zeros.
  Tensor(DType dtype, std::vector<int64_t> sizes);
  /// Refers to memory that `data` keeps alive, if it owns any, and that is aligned for the type.
  Tensor(DType dtype, std::vector<int64_t> sizes, std::shared_ptr<void> data);

  /// Refers to the caller's elements, which must outlive its use. A model never writes to them.
  template <class Range>
  static Tensor view(const Range& elements, std::vector<int64_t> sizes) {
    using T = std::remove_cvref_t<decltype(*std::data(elements))>;
    Tensor tensor(dtype_of<T>(), std::move(sizes),
                  {std::shared_ptr<void>(), const_cast<T*>(std::data(elements))});
    if (tensor.count() != std::ssize(elements))
      throw Error(Error::Kind::input, "the sizes do not match the number of elements");
    return tensor;
  }

  DType dtype() const { return dtype_; }
  const std::vector<int64_t>& sizes() const { return sizes_; }
  int64_t count() const;
  int64_t bytes() const;
  const void* data() const { return data_.get(); }
  void* mutable_data() { return data_.get(); }

  /// A new tensor, rounded to the nearest. Both types are float32, float16 or bfloat16.
  Tensor to(DType dtype) const;

  /// Throws unless T is the type of the elements.
  template <class T>
  std::span<const T> values() const {
    if (dtype_ != dtype_of<T>())
      throw Error(Error::Kind::input, "the elements are of another type");
    return {static_cast<const T*>(data()), static_cast<size_t>(count())};
  }

 private:
  template <class T>
  static constexpr DType dtype_of() {
    if constexpr (std::is_same_v<T, bool>)
      return DType::boolean;
    else if constexpr (std::is_same_v<T, float>)
      return DType::float32;
    else if constexpr (std::is_same_v<T, double>)
      return DType::float64;
    else if constexpr (std::is_same_v<T, uint8_t>)
      return DType::uint8;
    else {
      static_assert(std::is_integral_v<T> && std::is_signed_v<T>, "there is no such dtype");
      return sizeof(T) == 8   ? DType::int64
             : sizeof(T) == 4 ? DType::int32
             : sizeof(T) == 2 ? DType::int16
                              : DType::int8;
    }
  }

  DType dtype_;
  std::vector<int64_t> sizes_;
  std::shared_ptr<void> data_;
};

using Tensors = std::map<std::string, Tensor>;

struct InputInfo {
  std::string name;  ///< Of `forward`'s parameter; what is inside a container adds ".key" or ".0".
  DType dtype;
  std::vector<int64_t> sizes;  ///< -1 where it varies.
};

struct Options {
  /// The most threads that work on a call. One model's calls at the same time share them. With 0,
  /// it is the number of processors that the process may use, within its cgroups' quota, and all
  /// the models that were opened so share those.
  int threads = 0;
  /// Whether to check the weights against their checksums, which reads the whole file.
  bool verify = true;
};

class Runner;

/// An opened file. Copies share it, and any number of threads can run it at once.
class STROP_API Model {
 public:
  /// Maps the file, which may then be replaced or deleted, but must not be written to.
  static Model open(const std::filesystem::path& path, const Options& options = {});

  const std::vector<InputInfo>& inputs() const;
  /// A lone result is "output", and those in a dict have its keys. Items of a tuple are "output.0"
  /// and so on.
  const std::vector<std::string>& outputs() const;

  /// The results belong to the caller. A result that is a number has no dimensions.
  Tensors run(const Tensors& inputs) const;

 private:
  friend class Runner;
  explicit Model(std::shared_ptr<const Runner> runner) : runner_(std::move(runner)) {}

  std::shared_ptr<const Runner> runner_;
};

/// How tokens are chosen. The names and meanings are those of Transformers.
struct GenerationSettings {
  /// Without it, generation goes on to the length that the model was exported with.
  std::optional<int64_t> max_new_tokens;
  int64_t min_new_tokens = 0;  ///< No stop id is chosen before this many.
  bool do_sample = false;      ///< Otherwise it is greedy, and the next four are not used.
  double temperature = 1;
  int64_t top_k = 0;  ///< 0 keeps all the tokens.
  double top_p = 1;
  std::optional<uint64_t> seed;  ///< Without it, each call draws its own.
  double repetition_penalty = 1;
  std::vector<int64_t> stop_ids;
};

struct Generated {
  enum class End : uint8_t {
    stop_id,  ///< It is the last of the ids.
    length,   ///< The limit in the settings, or the model's own.
    cancelled,
  };
  std::vector<int64_t> ids;  ///< The new ones.
  End end;
};

/// Is given each new id as it is chosen, and returns whether to go on. What it throws reaches the
/// caller of `generate`.
using OnToken = std::function<bool(int64_t)>;

class Decoder;
class Sequence;

/// One sequence and its KV cache. It serves one call at a time, and may outlive its `Generator`.
class STROP_API Conversation {
 public:
  Conversation(Conversation&&) noexcept;
  Conversation& operator=(Conversation&&) noexcept;
  ~Conversation();

  /// Adds `ids`, which may be none, and continues from there. Earlier turns are not computed again.
  /// If the ids or the settings are refused, the conversation stays as it was.
  Generated generate(std::span<const int64_t> ids, const GenerationSettings& settings,
                     const OnToken& on_token = {});
  /// All that it has been given and has generated, after any ids that a decoder starts with.
  const std::vector<int64_t>& ids() const;

 private:
  friend class Generator;
  explicit Conversation(std::unique_ptr<Sequence> sequence);

  std::unique_ptr<Sequence> sequence_;
};

/// A file from `strop.export(..., generate=True)`. Copies share it, and any number of threads can
/// generate at once, on one copy of the weights.
class STROP_API Generator {
 public:
  /// As `Model::open`.
  static Generator open(const std::filesystem::path& path, const Options& options = {});

  /// Those of the model's `generation_config`.
  const GenerationSettings& settings() const;
  int64_t vocabulary_size() const;
  /// The most ids that a conversation can hold; 0 if the model sets no limit.
  int64_t max_length() const;
  /// What its encoder takes, if it has one.
  const std::optional<InputInfo>& source() const;

  /// Continues a prompt; or with an encoder, answers it.
  Generated generate(std::span<const int64_t> ids, const GenerationSettings& settings,
                     const OnToken& on_token = {}) const;

  /// For a model with no encoder.
  Conversation start() const;
  /// Runs the encoder on one sequence of ids, or of features such as audio's.
  Conversation start(const Tensor& source) const;

 private:
  friend class Decoder;
  explicit Generator(std::shared_ptr<const Decoder> decoder) : decoder_(std::move(decoder)) {}

  std::shared_ptr<const Decoder> decoder_;
};

}  // namespace strop::engine
