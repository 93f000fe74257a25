#pragma once

#include <algorithm>
#include <cstdint>

#include "base/team.h"
#include "kernels/matrix.h"

namespace strop::kernels {

/// One direction of one recurrent layer. Arrays are contiguous, and gates are in torch's order.
///
/// Only the products with the state are here. Those with the inputs, and those for the weights'
/// gradients, are GEMMs over all the steps at once.
struct Recurrence {
  enum class Cell : uint8_t { lstm, gru };
  /// The numbers that a record has for each step, item and unit. Their order is the kernels' own.
  static constexpr int64_t kRecorded = 5;

  struct Forward {
    const float* driven;  ///< step x item x gate: the inputs' share of the gates, bias included.
    Reals weights;        ///< gate x width
    const float* bias;    ///< gate
    const float* hidden;  ///< item x width: the state before the first step.
    float* memory;        ///< item x width, updated in place. An LSTM's only.
    float* packed;        ///< A workspace of `packed_floats`, or null to read the weights in place.
    float* out;           ///< step x item x width
    // Both or neither, for gradients.
    float* record = nullptr;
    float* before = nullptr;  ///< step x item x width: the hidden state that each step began with.
  };

  /// Each of these but the first three is the gradient of what it is named for.
  struct Backward {
    const float* record;
    Reals weights;
    float* packed;       ///< A workspace of `packed_floats`.
    Matrix out;          ///< item x width, of step 0, with each row's elements adjacent.
    int64_t out_stride;  ///< From step to step.
    float* carried;      ///< item x width: an LSTM's last memory or a GRU's last hidden state,
                         ///< updated in place. An LSTM's ends as that of its first memory.
    const float* last;   ///< item x width: an LSTM's last hidden state.
    float* driven;       ///< step x item x gate
    float* recurrent;    ///< The same, for the state's share of the gates. An LSTM's is `driven`.
    float* hidden;       ///< item x width, optional: the state before the first step.
  };

  Cell cell;
  bool reverse;
  int64_t steps;
  int64_t batch;
  int64_t width;

  int64_t gates() const { return cell == Cell::lstm ? 4 : 3; }
  int64_t gate_count() const { return width * gates(); }
  int64_t packed_floats() const { return gate_count() * ((width + 15) / 16 * 16); }
  /// Read in place, each row of weights costs a sum across lanes for each item in each step.
  /// Packing it costs as much as one such sum for every four elements.
  bool gains_from_packing() const {
    return batch > 2 && 4 * steps * batch >= std::max<int64_t>(width, 64);
  }
  double step_cycles() const {
    return static_cast<double>(batch + 2) * static_cast<double>(gate_count()) *
           static_cast<double>(width + 32) / 16;
  }

  void run(const Forward& arrays, const Team& team) const;
  void run(const Backward& arrays, const Team& team) const;
};

}  // namespace strop::kernels
