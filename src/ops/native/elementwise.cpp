// Ops that compute each element on its own.
#include "base/loop_nest.h"
#include "ops/chain.h"
#include "ops/definitions.h"

namespace strop::ops {
namespace {

/// map(chain), or one function of kernels/functions-inl.h with the arguments a, b and c. Inputs
/// broadcast. The result lies in the order of the first input that has all its elements.
void map(Planning& p, const Node& node) {
  const std::optional<Chain> chain = Chain::of(node);
  if (!chain) fail("this is not an elementwise op");
  kernels::Map map = chain->compile();
  const Dims sizes = p.sizes(node.result());

  std::vector<Layout> layouts(1);
  std::vector<std::pair<Address, int64_t>> operands(1);
  Dims order = natural_order(sizes.size());
  int64_t most = 0;
  for (const Value* value : chain->inputs) {
    require(value != nullptr, "an input is missing");
    const Tensor input = p.read(value);
    layouts.push_back(input.broadcast_to(sizes));
    operands.emplace_back(input.address, size_of(input.dtype));
    if (const int64_t distinct = std::min(input.count(), input.extent()); distinct > most) {
      most = distinct;
      order = layouts.back().order();
    }
  }
  const Tensor out = p.result(node.result(), order).expect(chain->calls.back().type);
  layouts[0] = out;
  operands[0] = {out.address, size_of(out.dtype)};

  const double cycles = map.cycles() * static_cast<double>(out.count());
  p.emit(
      [nest = LoopNest(layouts), map = std::move(map),
       operands = std::move(operands)](const Call& call) {
        nest.for_each(
            call.team, map.cycles(), [&](const LoopNest::Offsets& at, int64_t rows, int64_t cols) {
              std::array<kernels::Block, LoopNest::kMaxTensors> blocks;
              for (size_t i = 0; i < operands.size(); ++i) {
                blocks[i] = {call.at<std::byte>(operands[i].first, at[i] * operands[i].second),
                             nest.row_stride(i), nest.col_stride(i)};
              }
              map.run(rows, cols, &blocks[1], blocks[0]);
            });
      },
      cycles);
}

/// maps(chains): a contiguous result for each chain, whose inputs have its sizes or one element.
/// The threads share the chains out.
void maps(Planning& p, const Node& node) {
  struct Operand {
    Address address;
    int64_t stride;
  };
  struct Part {
    kernels::Map map;
    size_t first;  // Its operands: the result, and then the inputs.
    size_t end;
    int64_t count;
  };
  std::vector<Part> parts;
  std::vector<Operand> operands;
  double cycles = 0;
  require(node["chains"].list().size() == node.results.size() && !node.results.empty(),
          "each chain has one result");
  for (const Value* result : node.results) {
    const Chain chain = Chain::from_argument(node["chains"][parts.size()]);
    kernels::Map map = chain.compile();
    const Tensor out = p.result(result).expect(chain.calls.back().type);
    const size_t first = operands.size();
    operands.push_back({out.address, 1});
    for (const Value* value : chain.inputs) {
      require(value != nullptr, "an input is missing");
      const Tensor input = p.contiguous(p.read(value));
      if (input.count() != 1) input.expect(input.dtype, out.sizes);
      operands.push_back({input.address, input.count() == 1 ? 0 : 1});
    }
    cycles += 500 + map.cycles() * static_cast<double>(out.count());
    parts.push_back({std::move(map), first, operands.size(), out.count()});
  }
  p.emit(
      [=](const Call& call) {
        call.team.split(std::ssize(parts), cycles / static_cast<double>(parts.size()),
                        [&](int64_t begin, int64_t end, const Team&) {
                          std::array<kernels::Block, kernels::Map::kMaxInputs + 1> blocks;
                          for (const Part& part : std::span(parts).subspan(begin, end - begin)) {
                            for (size_t i = part.first; i < part.end; ++i)
                              blocks[i - part.first] = {call.at<std::byte>(operands[i].address), 0,
                                                        operands[i].stride};
                            part.map.run(1, part.count, &blocks[1], blocks[0]);
                          }
                        });
      },
      cycles);
}

/// scalar(value): arithmetic on symbols, as a tensor with no dimensions.
void scalar(Planning& p, const Node& node) {
  p.define(node.result(),
           p.scalar(node.result()->dtype(), node["value"].expr().evaluate(p.symbols())));
}

/// arange(start, step): int64 or float32, as many as the result has.
void arange(Planning& p, const Node& node) {
  const Tensor out = p.result(node.result());
  const Number start = node["start"].expr().evaluate(p.symbols());
  const Number step = node["step"].expr().evaluate(p.symbols());
  const auto emit = [&]<class T, class Wide>(T /*type*/, Wide first, Wide stride) {
    p.emit(
        [first, stride, count = out.count(), address = out.address](const Call& call) {
          T* to = call.at<T>(address);
          for (int64_t i = 0; i < count; ++i)
            to[i] = static_cast<T>(first + stride * static_cast<Wide>(i));
        },
        static_cast<double>(out.count()));
  };
  if (out.dtype == DType::f32) return emit(float{}, as_real(start), as_real(step));
  out.expect(DType::i64);
  emit(int64_t{}, static_cast<uint64_t>(as_integer(start)),
       static_cast<uint64_t>(as_integer(step)));
}

}  // namespace

Definitions elementwise() {
  Definitions all{{.schema = "map(List chain)", .plan = map},
                  {.schema = "maps(List chains)", .plan = maps},
                  {.schema = "scalar(number value)", .plan = scalar, .cycles = 1},
                  {.schema = "arange(number start, number step)", .plan = arange, .cycles = 1}};
  constexpr std::array kOperands{"(Real a)", "(Real a, Real b)", "(Real a, Real b, Real c)"};
  for (const kernels::Function& function : kernels::all_functions()) {
    // A cast's flags are for keep_float32.cpp.
    const char* operands = function.name == "cast" ? "(Real a, [bool is_exact], [bool is_implicit])"
                                                   : kOperands.at(function.arity - 1);
    all.push_back({.schema = std::string(function.name) + operands,
                   .plan = map,
                   .is_function = true,
                   .first_inner_dim = no_dim,
                   .cycles = function.cycles});
  }
  return all;
}

}  // namespace strop::ops
