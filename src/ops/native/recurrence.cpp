// One direction of an LSTM's or a GRU's layer: see kernels::Recurrence. An LSTM has a memory.
#include "kernels/recurrent.h"
#include "ops/definitions.h"

namespace strop::ops {
namespace {

using kernels::Recurrence;

/// `out` is step x item x width.
Recurrence recurrence_of(const Node& node, const Tensor& out) {
  return {.cell = node["memory"].none() ? Recurrence::Cell::gru : Recurrence::Cell::lstm,
          .reverse = node["reverse"].flag(),
          .steps = out.expect(DType::f32, 3).sizes[0],
          .batch = out.sizes[1],
          .width = out.sizes[2]};
}

Address adjacent_floats(Planning& p, const Argument& argument, const Dims& sizes) {
  return p.contiguous(p.read(argument).expect(DType::f32, sizes)).address;
}

Tensor recurrent_weights(Planning& p, const Node& node, const Recurrence& layer) {
  return p.contiguous(p.read(node["weights"]).expect_real({layer.gate_count(), layer.width}));
}

Address room_for_packing(Planning& p, const Recurrence& layer) {
  return p.allocate(DType::f32, Layout::contiguous({layer.packed_floats()})).address;
}

/// recur(driven, weights, bias, hidden, memory, reverse, records): the hidden state after each
/// step, and an LSTM's last memory. If it `records`, there follow the hidden state before each step
/// and the record for `recur_gradient`.
void recur(Planning& p, const Node& node) {
  const Tensor out = p.result(node.result());
  const Recurrence layer = recurrence_of(node, out);
  const bool is_lstm = layer.cell == Recurrence::Cell::lstm;
  const bool records = node.find("records") != nullptr && node["records"].flag();
  const size_t count = (is_lstm ? 2 : 1) + (records ? 2 : 0);
  require(node.results.size() == count, "expected ", count, " results");
  const Dims state{layer.batch, layer.width};
  const Address driven =
      adjacent_floats(p, node["driven"], {layer.steps, layer.batch, layer.gate_count()});
  const Tensor weights = recurrent_weights(p, node, layer);
  const Address bias = adjacent_floats(p, node["bias"], {layer.gate_count()});
  const Address hidden = adjacent_floats(p, node["hidden"], state);
  const Address packed = layer.gains_from_packing() ? room_for_packing(p, layer) : Address();
  Tensor memory;
  if (is_lstm) {
    memory = p.result(node.results[1]).expect(DType::f32, state);
    p.copy(p.read(node["memory"]).expect_real(state), memory);
  }
  Address before;
  Address record;
  if (records) {
    const Dims sizes{layer.steps, layer.batch, Recurrence::kRecorded * layer.width};
    before = p.result(node.results[count - 2]).expect(DType::f32, out.sizes).address;
    record = p.result(node.results[count - 1]).expect(DType::f32, sizes).address;
  }
  p.emit(
      [=, kept = memory.address, to = out.address](const Call& call) {
        layer.run(Recurrence::Forward{.driven = call.at<float>(driven),
                                      .weights = call.reals(weights),
                                      .bias = call.at<float>(bias),
                                      .hidden = call.at<float>(hidden),
                                      .memory = call.at<float>(kept),
                                      .packed = call.at<float>(packed),
                                      .out = call.at<float>(to),
                                      .record = call.at<float>(record),
                                      .before = call.at<float>(before)},
                  call.team);
      },
      static_cast<double>(layer.steps) * layer.step_cycles());
}

/// recur_gradient(out, hidden, memory, record, weights, reverse), where the first three are the
/// gradients of all the hidden states, of the last, and of an LSTM's last memory. It gives that of
/// `driven`; then that of an LSTM's first memory, or of the state's share of a GRU's gates; and
/// then, if there is a third result, that of the first hidden state.
void recur_gradient(Planning& p, const Node& node) {
  const Tensor out = p.with_rows(p.read(node["out"]).expect(DType::f32, 3));
  const Recurrence layer = recurrence_of(node, out);
  const bool is_lstm = layer.cell == Recurrence::Cell::lstm;
  require(node.results.size() == 2 || node.results.size() == 3, "expected 2 or 3 results");
  require(layer.steps > 0, "the sequence is empty");
  const Dims state{layer.batch, layer.width};
  const Tensor weights = recurrent_weights(p, node, layer);
  const Dims gates{layer.steps, layer.batch, layer.gate_count()};
  const Address record = adjacent_floats(
      p, node["record"], {layer.steps, layer.batch, Recurrence::kRecorded * layer.width});
  const Address last = is_lstm ? adjacent_floats(p, node["hidden"], state) : Address();
  const Address packed = room_for_packing(p, layer);
  const Address driven = p.result(node.results[0]).expect(DType::f32, gates).address;
  const Tensor second = p.result(node.results[1]).expect(DType::f32, is_lstm ? state : gates);
  const Address hidden = node.results.size() == 3
                             ? p.result(node.results[2]).expect(DType::f32, state).address
                             : Address();
  const Tensor carried = is_lstm ? second : p.allocate(DType::f32, Layout::contiguous(state));
  p.copy(p.read(node[is_lstm ? "memory" : "hidden"]).expect_real(state), carried);
  p.emit(
      [=, kept = carried.address, recurrent = is_lstm ? driven : second.address](const Call& call) {
        layer.run(Recurrence::Backward{.record = call.at<float>(record),
                                       .weights = call.reals(weights),
                                       .packed = call.at<float>(packed),
                                       .out = call.matrix(out),
                                       .out_stride = out.strides[0],
                                       .carried = call.at<float>(kept),
                                       .last = call.at<float>(last),
                                       .driven = call.at<float>(driven),
                                       .recurrent = call.at<float>(recurrent),
                                       .hidden = call.at<float>(hidden)},
                  call.team);
      },
      static_cast<double>(layer.steps) * layer.step_cycles());
}

}  // namespace

Definitions recurrence() {
  return {
      {.schema = "recur(Tensor driven, Real weights, Tensor bias, Tensor hidden, Tensor? memory,"
                 " bool reverse, [bool records])",
       .plan = recur},
      {.schema = "recur_gradient(Tensor out, Tensor hidden, Tensor? memory, Tensor record,"
                 " Real weights, bool reverse)",
       .plan = recur_gradient}};
}

}  // namespace strop::ops
