#include "runtime/run.h"

#include <algorithm>

#include "runtime/caller.h"
#include "runtime/frame.h"
#include "runtime/late.h"

namespace strop {
namespace {

/// Below this, waking a pool's threads takes longer than they would save.
constexpr double kCyclesForThreads = 30'000;

void place_buffers(const Plan& plan, std::span<const Actual> inputs, const Weights* weights,
                   Frame& frame) {
  frame.buffers.assign(plan.buffer_count, nullptr);
  for (size_t i = 0; i < inputs.size(); ++i) frame.buffers[i] = inputs[i].data;
  frame.lengths.resize(std::max(frame.lengths.size(), frame.buffers.size()));
  for (const auto& [position, symbol] : plan.ragged_inputs) {
    if (!inputs[position].sizes.empty())
      frame.symbols[symbol] = frame.lengths[position] = inputs[position].sizes[0];
  }
  for (const auto& [buffer, offset] : plan.in_arena)
    frame.buffers[buffer] = frame.memory() + offset;
  for (const auto& [buffer, data] : plan.in_constants) frame.buffers[buffer] = data;
  for (const auto& [buffer, index] : plan.in_weights) {
    if (weights == nullptr) fail("the program needs its derived weights");
    frame.buffers[buffer] = weights->data(index);
  }
}

void run_step(const Plan::Step& step, const Resources& resources, Frame& frame, const Team& team,
              kernels::Arithmetic float32_products) {
  const auto start =
      resources.profile != nullptr ? Profile::Clock::now() : Profile::Clock::time_point();
  for (const auto& [buffer, bytes] : step.allocations)
    frame.buffers[buffer] = resources.memory.allocate(buffer, bytes);
  try {
    if (step.foreign) {
      step.foreign->op->run(*step.foreign, resources.memory, frame.buffers, frame.symbols);
    } else {
      LateFacts late(frame, resources.memory, team, float32_products);
      step.kernel ? step.kernel(late.call()) : late.plan_and_run(step);
    }
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(NodeError(step.node->path, step.node->op, error.what()).what());
  } catch (const Error& error) {
    throw NodeError(step.node->path, step.node->op, error.what());
  }
  for (const int buffer : step.releases) {
    resources.memory.release(buffer);
    if (!frame.owners.empty()) frame.owners[buffer] = nullptr;
  }
  if (resources.profile != nullptr)
    resources.profile->add(*step.node, start, Profile::Clock::now());
}

}  // namespace

void run(const Plan& plan, std::span<const Actual> inputs, const Resources& resources,
         FunctionRef<void(std::span<const Number>)> finish) {
  const Caller caller(resources.pool);
  const int threads = caller.threads();
  const Frame::Lease frame = Frame::take(plan.arena_bytes + threads * plan.scratch_bytes);
  frame->symbols = plan.symbols;
  place_buffers(plan, inputs, resources.weights, *frame);

  double late_cycles = place_loose_inputs(plan, inputs, *frame);  // The plan could not count them.
  for (const auto& input : plan.ragged_inputs) {
    if (!inputs[input.position].sizes.empty())
      late_cycles += 8 * static_cast<double>(inputs[input.position].sizes[0]);
  }

  const kernels::Arithmetic float32_products = resources.memory.float32_products();
  // A foreign op needs the pool for itself, so a team lasts for one stretch of native steps.
  for (auto step = plan.steps.begin(); step != plan.steps.end();) {
    auto end = step + 1;
    double cycles = step->foreign ? 0 : step->cycles + late_cycles;
    for (; !step->foreign && end != plan.steps.end() && !end->foreign; ++end) cycles += end->cycles;
    Team::gather(resources.pool, cycles >= kCyclesForThreads ? threads : 1,
                 frame->memory() + plan.arena_bytes, plan.scratch_bytes, [&](const Team& team) {
                   for (; step != end; ++step)
                     run_step(*step, resources, *frame, team, float32_products);
                 });
  }
  finish(frame->symbols);
}

}  // namespace strop
