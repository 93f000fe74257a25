// Ops that pool the rows of tables.
#include "ops/native/lookup.h"
#include "kernels/bags.h"
#include "ops/definitions.h"

namespace strop::ops {
namespace {

struct Table {
  kernels::Bags bags;
  Tensor table;
  Address offsets, out;
  Tensor ids, weights;
};

bool is_in_bytes(const Argument& part) {
  return part.get<Value*>() == nullptr && part.list().size() > bag::kPacked;
}

ArgumentPlaces packed_tables(const Node& node) {
  ArgumentPlaces tables;
  for (const Argument& part : node["parts"].list()) {
    if (is_in_bytes(part)) tables.push_back(&part[bag::kTable]);
  }
  return tables;
}

Table plan_table(Planning& p, const Argument& part, const Tensor& out, int64_t column) {
  Tensor table = p.read(part[bag::kTable]).expect_real(2);
  if (!is_in_bytes(part)) table = p.with_rows(table);
  Tensor ids = part[bag::kOffsets].none()
                   ? p.with_rows(p.read(part[bag::kIds]).expect(DType::i64, 2))
                   : p.read_vector(part[bag::kIds]).expect(DType::i64);
  using enum kernels::Pooling;
  const auto pooling =
      one_of<kernels::Pooling>(part[bag::kPooling], {{"sum", sum}, {"mean", mean}, {"max", max}});
  Table planned{{.pooling = pooling,
                 .table_rows = table.sizes[0],
                 .table_stride = table.strides[0],
                 .width = table.sizes[1],
                 .modulus = part[bag::kModulus].integer(),
                 .skipped = p.integer(part[bag::kSkipped]),
                 .id_count = ids.sizes.back(),
                 .out_stride = out.strides[0]},
                table};
  if (is_in_bytes(part)) {
    planned.table.dtype = DType::f32;
    planned.table.address =
        p.read_vector(part[bag::kPacked])
            .expect(DType::i32, Dims{kernels::ByteTable::words(table.sizes[0], table.sizes[1])})
            .address;
    planned.bags.table_stride = kernels::ByteTable::stride(table.sizes[1]);
    planned.bags.is_bytes = true;
  }
  if (part[bag::kOffsets].none()) {
    require(ids.sizes[0] == out.sizes[0], "found ", ids.sizes[0], " bags, expected ", out.sizes[0]);
  } else {
    const Tensor offsets = p.contiguous(p.read(part[bag::kOffsets]).expect(DType::i64, 1));
    require(offsets.sizes[0] >= out.sizes[0], "found ", offsets.sizes[0], " offsets for ",
            out.sizes[0], " bags");
    planned.offsets = offsets.address;
    planned.bags.offset_count = offsets.sizes[0];
  }
  if (!part[bag::kWeights].none()) {
    require(!part[bag::kOffsets].none(), "only flat ids have weights");
    planned.weights = p.read_vector(part[bag::kWeights]).expect_real();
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
            placed[i].table = call.reals(tables[i].table);
            placed[i].ids = call.at<int64_t>(tables[i].ids.address);
            if (tables[i].ids.is_ragged) placed[i].id_count = call.length(tables[i].ids);
            require(tables[i].weights.rank() == 0 ||
                        call.length(tables[i].weights) == placed[i].id_count,
                    "there must be a weight for each id");
            placed[i].offsets = call.at<int64_t>(tables[i].offsets);
            placed[i].weights = call.reals(tables[i].weights);
            placed[i].out = call.at<float>(tables[i].out);
          }
          kernels::pool_bags(std::span(placed).first(tables.size()), count, call.team);
        },
        std::exchange(cycles, 0));
  };

  int64_t column = 0;
  for (const Argument& part : node["parts"].list()) {
    if (part.get<Value*>() != nullptr) {
      const Tensor matrix = p.read(part).expect_real(2);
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
  return {{.schema = "bags(RealList parts)",
           .plan = bags,
           .takes_ragged = true,
           .read_for_sizes = packed_tables}};
}

}  // namespace strop::ops
