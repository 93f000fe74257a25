#include "kernels/recurrent.h"

#include "kernels/targets.h"

namespace strop::testing {
namespace {

using kernels::Recurrence;

/// A layer's operands, and its results by the definition.
struct RecurrentCase {
  explicit RecurrentCase(const Recurrence& layer) : layer(layer) {
    for (float& x : weights) x /= std::sqrt(static_cast<float>(layer.width));
  }

  /// All the hidden states, and then the last memory.
  Doubles results(const Doubles& inputs) const {
    const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
    const int64_t width = layer.width, gates = layer.gate_count();
    const double* first = inputs.data() + driven.size();
    Doubles all(layer.steps * states), h(first, first + states);
    Doubles c(first + states, first + 2 * states);
    for (int64_t turn = 0; turn < layer.steps; ++turn) {
      const int64_t step = layer.reverse ? layer.steps - 1 - turn : turn;
      for (int64_t at = 0; at < states; ++at) {
        const int64_t item = at / width;
        std::array<double, 4> x{}, s{};
        for (int64_t gate = 0; gate < layer.gates(); ++gate) {
          const int64_t row = gate * width + at % width;
          const float* w = &weights[row * width];
          const double* state = &h[item * width];
          double sum = bias[row];
          for (int64_t k = 0; k < width; ++k) sum += w[k] * state[k];
          x[gate] = inputs[(step * layer.batch + item) * gates + row];
          s[gate] = sum;
        }
        const double a = sigmoid(x[0] + s[0]), b = sigmoid(x[1] + s[1]);
        if (is_lstm) c[at] = b * c[at] + a * std::tanh(x[2] + s[2]);
        all[step * states + at] = is_lstm ? sigmoid(x[3] + s[3]) * std::tanh(c[at])
                                          : (1 - b) * std::tanh(x[2] + a * s[2]) + b * h[at];
      }
      std::copy_n(all.begin() + step * states, states, h.begin());
    }
    all.insert(all.end(), c.begin(), c.end());
    return all;
  }

  Recurrence layer;
  bool is_lstm = layer.cell == Recurrence::Cell::lstm;
  int64_t states = layer.batch * layer.width;
  Floats driven = random_floats(layer.steps * layer.batch * layer.gate_count());
  Floats weights = random_floats(layer.gate_count() * layer.width);
  Floats bias = random_floats(layer.gate_count());
  Floats hidden = random_floats(states);
  Floats memory = random_floats(states);
};

Floats end_to_end(std::initializer_list<Floats> parts) {
  Floats all;
  for (const Floats& part : parts) all.insert(all.end(), part.begin(), part.end());
  return all;
}

/// The gradients are checked along one random direction, against a central difference.
void expect_recurrence(const Recurrence& layer) {
  SCOPED_TRACE(str(layer.steps, "x", layer.batch, "x", layer.width));
  const RecurrentCase given(layer);
  const int64_t states = given.states;
  const Floats inputs = end_to_end({given.driven, given.hidden, given.memory});
  const Floats direction = random_floats(std::ssize(inputs));
  const Floats tangents = random_floats((layer.steps + 1) * states), last = random_floats(states);
  const auto moved = [&](double distance) {
    Doubles point(inputs.begin(), inputs.end());
    for (size_t i = 0; i < point.size(); ++i) point[i] += distance * direction[i];
    return given.results(point);
  };
  const Doubles expected = moved(0), ahead = moved(1e-5), behind = moved(-1e-5);
  const int64_t end = (layer.reverse ? 0 : layer.steps - 1) * states;
  double slope = 0;
  for (int64_t i = 0; i < (layer.steps + int64_t{given.is_lstm}) * states; ++i) {
    const double weight = tangents[i] + (i >= end && i < end + states ? last[i - end] : 0.0);
    slope += weight * (ahead[i] - behind[i]) / 2e-5;
  }

  const auto check = [&](bool packs, const Team& team) {
    Floats memory = given.memory, packed(layer.packed_floats()), out(layer.steps * states);
    Floats record(Recurrence::kRecorded * out.size()), before(out.size());
    layer.run(
        Recurrence::Forward{given.driven.data(), given.weights.data(), given.bias.data(),
                            given.hidden.data(), memory.data(), packs ? packed.data() : nullptr,
                            out.data(), record.data(), before.data()},
        team);
    expect_close(end_to_end({out, memory}), expected);
    const Floats others(out.begin() + (layer.reverse ? states : 0),
                        out.end() - (layer.reverse ? 0 : states));
    EXPECT_EQ(before, layer.reverse ? end_to_end({others, given.hidden})
                                    : end_to_end({given.hidden, others}));

    Floats carried = given.is_lstm ? Floats(tangents.end() - states, tangents.end()) : last;
    Floats driven(given.driven.size()), shares(driven.size()), hidden(states);
    layer.run(Recurrence::Backward{record.data(),
                                   given.weights.data(),
                                   packed.data(),
                                   {tangents.data(), layer.width, 1},
                                   states,
                                   carried.data(),
                                   last.data(),
                                   driven.data(),
                                   given.is_lstm ? driven.data() : shares.data(),
                                   hidden.data()},
              team);
    const Floats found = end_to_end({driven, hidden, given.is_lstm ? carried : Floats()});
    double along = 0;
    for (size_t i = 0; i < found.size(); ++i) along += double{found[i]} * direction[i];
    EXPECT_NEAR(along, slope, 1e-3);
  };
  on_every_target([&] {
    for (const int threads : {1, 3})
      with_team(threads, 0, [&](const Team& team) { check(threads > 1 || layer.batch > 4, team); });
  });
}

TEST(Recurrence, BothCellsAndTheirGradientsMatchTheReference) {
  for (const auto cell : {Recurrence::Cell::lstm, Recurrence::Cell::gru}) {
    const bool reverse = cell == Recurrence::Cell::gru;
    expect_recurrence({cell, reverse, 3, 1, 19});
    expect_recurrence({cell, !reverse, 1, 5, 1});
    expect_recurrence({cell, !reverse, 4, 43, 17});  // Threads divide the items,
    expect_recurrence({cell, reverse, 3, 3, 131});   // and here the units.
  }
}

}  // namespace
}  // namespace strop::testing
