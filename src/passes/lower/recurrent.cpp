// LSTMs and GRUs, which capture keeps as ops of its own so that the length of a sequence can stay
// symbolic: whole stacks, or one direction of a layer and its gradient.
#include "kernels/recurrent.h"
#include "passes/lower/lowering.h"

namespace strop::lowering {
namespace {

Results recurrent(Lowering& l) {
  Value* x = l.floats("x");
  std::vector<Value*> states = l["states"].values();
  std::vector<Value*> parameters = l["parameters"].values();
  for (std::vector<Value*>* list : {&states, &parameters}) {
    for (Value*& each : *list) {
      require(each->dtype() == l.dtype(), "there is no kernel for ", each->dtype());
      each = l.widen(each);
    }
  }
  const int64_t directions = l.flag("bidirectional") ? 2 : 1;
  const int64_t layers = l["layers"].integer();
  const int64_t each = l.flag("has_biases") ? 4 : 2;
  require(std::ssize(parameters) == layers * directions * each,
          "there is no kernel for projections");

  const int64_t time = l.flag("batch_first") ? 1 : 0;
  x = l.transpose(x, 0, time);
  const Expr steps = x->sizes()[0];
  const Shape state{states[0]->sizes()[1], states[0]->sizes()[2]};
  std::vector<std::vector<Value*>> finals(states.size());
  for (int64_t layer = 0; layer < layers; ++layer) {
    std::vector<Value*> sides;
    for (int64_t direction = 0; direction < directions; ++direction) {
      const int64_t index = layer * directions + direction;
      const auto own = std::span(parameters).subspan(index * each, each);
      const auto initial = [&](size_t i) {
        return i < states.size() ? l.reshape(l.slice(states[i], 0, index, 1), state) : nullptr;
      };
      std::vector<Type> types{{DType::f32, {steps, state[0], state[1]}}, {DType::f32, state}};
      types.resize(states.size());
      const Node& node =
          l.node("recur",
                 {{"driven", l.linear(x, l.transpose(own[0], 0, 1), each == 4 ? own[2] : nullptr)},
                  {"weights", own[1]},
                  {"bias", each == 4 ? own[3] : l.expand(l.real(0), {own[1]->sizes()[0]})},
                  {"hidden", initial(0)},
                  {"memory", initial(1)},
                  {"reverse", direction == 1}},
                 types);
      sides.push_back(node.result());
      finals[0].push_back(l.slice(node.result(), 0, direction == 1 ? 0 : steps - 1, 1));
      if (states.size() > 1)
        finals[1].push_back(l.reshape(node.results[1], {1, state[0], state[1]}));
    }
    x = l.concat(sides, 2);
  }
  std::vector<Value*> results{l.transpose(x, 0, time)};
  for (const auto& parts : finals) results.push_back(l.concat(parts, 0));
  return results;
}

/// The traced op gives all the hidden states, the last, the last memory, and the two for gradients.
Results one_direction(Lowering& l) {
  l.ignore({"dtype"});
  Value* weights = l.promoted("weights");
  Value* bias = l.promoted("bias");
  Value* memory = l.promoted("memory");
  const Shape& sizes = l.sizes();
  const bool records = l.wants(3) || l.wants(4);
  std::vector<Type> types{{DType::f32, sizes}};
  if (memory != nullptr) types.push_back({DType::f32, memory->sizes()});
  if (records) {
    types.push_back({DType::f32, sizes});
    types.push_back({DType::f32, with_size(sizes, 2, sizes[2] * kernels::Recurrence::kRecorded)});
  }
  Arguments arguments{{"driven", l.promoted("driven")},
                      {"weights", weights},
                      {"bias", bias != nullptr ? bias : l.zeros({weights->sizes()[0]})},
                      {"hidden", l.promoted("hidden")},
                      {"memory", memory},
                      {"reverse", l.flag("reverse")}};
  if (records) arguments.emplace_back("records", true);
  const std::vector<Value*> made = l.node("recur", std::move(arguments), types).results;
  std::vector<Value*> results{made[0], l.slice(made[0], 0, l.flag("reverse") ? 0 : sizes[0] - 1, 1),
                              memory != nullptr ? made[1] : nullptr};
  if (records) results.insert(results.end(), made.end() - 2, made.end());
  return results;
}

/// The traced op gives the gradients of both shares of the gates, and of both first states.
Results one_direction_gradient(Lowering& l) {
  l.ignore({"dtype"});
  Value* hidden = l.promoted("hidden");
  Value* memory = l.promoted("memory");
  const Type gates{DType::f32, l.sizes()};
  const Type state{DType::f32, hidden->sizes()};
  std::vector<Type> types{gates, memory != nullptr ? state : gates};
  if (l.wants(2)) types.push_back(state);
  std::vector<Value*> made = l.node("recur_gradient",
                                    {{"out", l.promoted("out")},
                                     {"hidden", hidden},
                                     {"memory", memory},
                                     {"record", l.promoted("record")},
                                     {"weights", l.promoted("weights")},
                                     {"reverse", l.flag("reverse")}},
                                    types)
                                 .results;
  made.resize(3);
  if (memory == nullptr) return made;
  return {made[0], made[0], made[2], made[1]};
}

}  // namespace

void add_recurrent(Rules& rules) {
  rules.add({"strop.recurrent"}, recurrent);
  rules.add({"strop.recur"}, one_direction);
  rules.add({"strop.recur_backward"}, one_direction_gradient);
}

}  // namespace strop::lowering
