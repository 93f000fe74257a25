// Ops that read at positions given by data.
#include "base/loop_nest.h"
#include "kernels/bags.h"
#include "kernels/move.h"
#include "ops/definitions.h"

namespace strop::ops {
namespace {

/// gather(x, from, wrap): `from` has an entry for each dimension of `x`. It is either the dimension
/// of the result whose coordinate to use, or int64 positions that broadcast to the result.
void gather(Planning& p, const Node& node) {
  const Tensor x = p.read(node["x"]);
  const Tensor out = p.result(node.result());
  require(node["from"].list().size() == x.rank(), "expected an entry for each dimension of ",
          x.sizes);
  std::vector<Layout> layouts{out, {out.sizes, Dims(out.rank(), 0)}};
  std::vector<std::pair<Address, kernels::Lookup>> lookups;
  for (size_t d = 0; d < x.rank(); ++d) {
    const Argument& from = node["from"][d];
    if (from.get<Value*>() != nullptr) {
      const Tensor positions = p.read(from).expect(DType::i64);
      layouts.push_back(positions.broadcast_to(out.sizes));
      lookups.push_back({positions.address, {{}, x.sizes[d], x.strides[d]}});
      continue;
    }
    const int64_t dim = from.integer();
    require(dim >= 0 && dim < std::ssize(out.sizes) &&
                (out.sizes[dim] <= x.sizes[d] || out.count() == 0),
            "cannot gather ", out.sizes, " from ", x.sizes);
    layouts[1].strides[dim] += x.strides[d];
  }
  const LoopNest nest(layouts);
  bool whole_rows = true;
  for (size_t i = 2; i < layouts.size(); ++i) whole_rows = whole_rows && nest.col_stride(i) == 0;
  const double cycles = whole_rows ? 0.5 : 3;
  p.emit(
      [nest, lookups, cycles, size = size_of(x.dtype), source = x.address,
       target = out.expect(x.dtype).address, wrap = node["wrap"].flag()](const Call& call) {
        nest.for_each(call.team, cycles,
                      [&](const LoopNest::Offsets& at, int64_t rows, int64_t cols) {
                        const auto block = [&](size_t i, Address address, int64_t bytes) {
                          return kernels::Block{call.at<std::byte>(address, at[i] * bytes),
                                                nest.row_stride(i), nest.col_stride(i)};
                        };
                        std::array<kernels::Lookup, kMaxRank> placed;
                        for (size_t i = 0; i < lookups.size(); ++i) {
                          placed[i] = lookups[i].second;
                          placed[i].positions = block(i + 2, lookups[i].first, sizeof(int64_t));
                        }
                        kernels::gather(size, rows, cols, block(1, source, size),
                                        std::span(placed).first(lookups.size()), wrap,
                                        block(0, target, size));
                      });
      },
      cycles * static_cast<double>(out.count()));
}

struct Table {
  kernels::Bags bags;
  Address table, offsets, out;
  Tensor ids, weights;
};

/// `part` is [table, ids, offsets, weights, pooling, modulus, skipped] and perhaps the result of
/// `pack_table`, to read in the table's place; see kernels::Bags. With
/// offsets the ids are flat, and may be ragged; without, they have a row for each bag.
Table plan_table(Planning& p, const Argument& part, const Tensor& out, int64_t column) {
  const Tensor table = p.with_rows(p.read(part[0]).expect(DType::f32, 2));
  Tensor ids = part[2].none() ? p.with_rows(p.read(part[1]).expect(DType::i64, 2))
                              : p.read_vector(part[1]).expect(DType::i64);
  const std::string& pooling = part[4].text();
  Table planned{{.pooling = pooling == "sum"    ? kernels::Pooling::sum
                            : pooling == "mean" ? kernels::Pooling::mean
                                                : kernels::Pooling::max,
                 .table_rows = table.sizes[0],
                 .table_stride = table.strides[0],
                 .width = table.sizes[1],
                 .modulus = part[5].integer(),
                 .skipped = p.integer(part[6]),
                 .id_count = ids.sizes.back(),
                 .out_stride = out.strides[0]},
                table.address};
  if (part.list().size() > 7) {
    planned.table =
        p.read_vector(part[7])
            .expect(DType::i32, Dims{kernels::ByteTable::words(table.sizes[0], table.sizes[1])})
            .address;
    planned.bags.table_stride = kernels::ByteTable::stride(table.sizes[1]);
    planned.bags.is_bytes = true;
  }
  if (part[2].none()) {
    require(ids.sizes[0] == out.sizes[0], "found ", ids.sizes[0], " bags, expected ", out.sizes[0]);
  } else {
    const Tensor offsets = p.contiguous(p.read(part[2]).expect(DType::i64, 1));
    require(offsets.sizes[0] >= out.sizes[0], "found ", offsets.sizes[0], " offsets for ",
            out.sizes[0], " bags");
    planned.offsets = offsets.address;
    planned.bags.offset_count = offsets.sizes[0];
  }
  if (!part[3].none()) {
    require(!part[2].none(), "only flat ids have weights");
    planned.weights = p.read_vector(part[3]).expect(DType::f32);
  }
  planned.ids = ids;
  planned.bags.id_stride = ids.strides[0];
  planned.out = out.slice(1, column, table.sizes[1]).address;
  return planned;
}

/// bags(parts): a row for each bag, with the parts side by side. A part is a table to pool from, or
/// a matrix to copy.
void bags(Planning& p, const Node& node) {
  constexpr size_t kTablesAtOnce = 64;
  const Tensor out = p.result(node.result()).expect(DType::f32, 2);
  std::vector<Table> tables;
  double cycles = 0;
  const auto flush = [&] {
    p.emit(
        [tables = std::exchange(tables, {}), count = out.sizes[0]](const Call& call) {
          std::array<kernels::Bags, kTablesAtOnce> placed;
          for (size_t i = 0; i < tables.size(); ++i) {
            placed[i] = tables[i].bags;
            placed[i].table = call.at<float>(tables[i].table);
            placed[i].ids = call.at<int64_t>(tables[i].ids.address);
            if (tables[i].ids.is_ragged) placed[i].id_count = call.length(tables[i].ids);
            require(tables[i].weights.rank() == 0 ||
                        call.length(tables[i].weights) == placed[i].id_count,
                    "there must be a weight for each id");
            placed[i].offsets = call.at<int64_t>(tables[i].offsets);
            placed[i].weights = call.at<float>(tables[i].weights.address);
            placed[i].out = call.at<float>(tables[i].out);
          }
          kernels::pool_bags(std::span(placed).first(tables.size()), count, call.team);
        },
        std::exchange(cycles, 0));
  };

  int64_t column = 0;
  for (const Argument& part : node["parts"].list()) {
    if (part.get<Value*>() != nullptr) {
      const Tensor matrix = p.read(part).expect(DType::f32, 2);
      p.copy(matrix, out.slice(1, column, matrix.sizes[1]));
      column += matrix.sizes[1];
      continue;
    }
    const kernels::Bags& added = tables.emplace_back(plan_table(p, part, out, column)).bags;
    column += added.width;
    const int64_t ids = std::max(tables.back().ids.count(), out.sizes[0]);
    cycles += static_cast<double>(ids) * static_cast<double>(20 + added.width);
    if (tables.size() == kTablesAtOnce) flush();
  }
  require(column == out.sizes[1], "the parts do not fill ", out.sizes);
  if (!tables.empty()) flush();
}

}  // namespace

Definitions lookup() {
  return {{"gather", {gather}}, {"bags", {.plan = bags, .takes_ragged = true}}};
}

}  // namespace strop::ops
