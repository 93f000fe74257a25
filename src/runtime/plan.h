#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/program.h"

namespace strop {

/// A program worked out for one set of sizes and strides: every view resolved, every buffer placed,
/// every kernel bound. Immutable. It points into the program, which must outlive it.
struct Plan {
  /// Throws if the inputs do not fit the program.
  Plan(const Program& program, std::span<const Actual> inputs);

  /// The operands and results of a node that is planned in each call.
  using Bindings = std::vector<std::pair<const Value*, Tensor>>;

  struct Step {
    const Node* node;
    Kernel kernel;  ///< Empty for a step that is foreign, or planned in each call.
    std::optional<ForeignCall> foreign;
    Bindings bindings;
    std::vector<std::pair<int, int64_t>> allocations;  ///< The call's own buffers and their bytes.
    std::vector<int> releases;
    double cycles = 0;
  };

  /// A buffer that starts at a fixed place: in the arena, in the weights, or in a constant.
  template <class Place>
  struct Placed {
    int buffer;
    Place place;
  };

  struct Output {
    std::optional<Held> held;  ///< If it is not a number or nothing.
    Argument other;
    /// In eager, no input and no other output shares its memory. A foreign op may have returned a
    /// view where eager had a copy, so the caller checks.
    bool is_unique = false;
    /// For a KV cache: the first of the positions to give, how many, and how many there are.
    std::optional<std::array<Expr, 3>> window;

    /// What is held, in a call that has ended with these symbols. It may be written to `room`.
    const Held& held_in(std::span<const Number> symbols, Held& room) const;
  };

  std::vector<Number> symbols;
  std::span<const Program::RaggedInput> ragged_inputs;
  const LooseLengths& loose;
  std::vector<Step> steps;
  std::vector<Output> outputs;
  int buffer_count = 0;
  std::vector<Placed<int64_t>> in_arena;
  std::vector<Placed<size_t>> in_weights;
  std::vector<Placed<std::byte*>> in_constants;
  int64_t arena_bytes = 0;
  int64_t scratch_bytes = 0;  ///< For each thread.
};

}  // namespace strop
