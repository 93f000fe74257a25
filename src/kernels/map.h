#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "base/dtype.h"

namespace strop::kernels {

/// A rectangle of elements. A stride of 0 repeats them.
struct Block {
  void* data;
  int64_t row_stride;
  int64_t col_stride;
};

/// What is known about one elementwise function (see functions-inl.h).
struct Function {
  std::string_view name;
  int index;
  int arity;
  int cycles;  ///< For one vector, roughly.
  bool on_reals;
  bool on_integers;

  bool accepts(DType type) const { return is_integer(type) ? on_integers : on_reals; }
};

std::span<const Function> all_functions();
const Function* find_function(std::string_view name);

/// A chain of elementwise functions, run in one pass over memory.
///
/// Nothing is generated: each function sweeps a block that is small enough for the intermediates to
/// stay in the first-level cache, so choosing the next function costs little per element.
class Map {
 public:
  static constexpr size_t kMaxInputs = 12;
  static constexpr size_t kMaxCalls = 40;

  /// Arguments number the inputs first and then the results of earlier calls. The function works in
  /// the type of its last argument, and its result is converted to `type`.
  struct Call {
    std::string_view function;
    DType type;
    std::vector<int> arguments;
  };

  /// The last call gives the output. Throws if the calls are malformed.
  Map(std::span<const DType> inputs, std::span<const Call> calls);

  /// `output` may be the very block that an input is.
  void run(int64_t rows, int64_t cols, const Block* inputs, Block output) const;

  /// The cost of one element, roughly.
  double cycles() const { return cycles_; }

  /// One sweep. Its result goes to register `target`.
  struct Instruction {
    enum class Kind : uint8_t { load, apply, convert };
    Kind kind;
    DType from;
    DType to;
    uint8_t index;  ///< Of the input or the function.
    uint8_t target;
    std::array<uint8_t, 3> sources;
  };

  struct Code {
    std::vector<Instruction> instructions;
    std::vector<DType> inputs;
    DType output;
    int registers;
    int64_t register_bytes;
    int64_t capacity;  ///< Elements in a register.
  };

 private:
  Code code_;
  double cycles_ = 0;
};

}  // namespace strop::kernels
