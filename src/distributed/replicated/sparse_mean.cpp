#include "distributed/replicated/sparse_mean.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <atomic>

#include "aten/result_memory.h"

namespace strop::distributed {
namespace {

/// One rank's gradient of one parameter.
struct SparseRows {
  at::Tensor indices;
  at::Tensor values;
};

/// A gradient's shape is told as rows x this + sparse dimensions, which is 0 for no gradient.
constexpr int64_t kMostDims = 256;

/// One rank's after the other's. A lone number goes in the round's notice.
std::vector<int64_t> gather_numbers(Group& group, const std::string& what,
                                    const std::vector<int64_t>& own) {
  if (own.size() == 1) return group.tell(what, own[0]);
  const at::Tensor all = group.all_gather(what, at::tensor(at::IntArrayRef(own), at::kLong));
  return {all.const_data_ptr<int64_t>(), all.const_data_ptr<int64_t>() + all.numel()};
}

at::Tensor new_values(const at::Tensor& parameter, int64_t sparse_dims, int64_t count) {
  std::vector<int64_t> sizes = parameter.sizes().slice(sparse_dims).vec();
  sizes.insert(sizes.begin(), count);
  return parameter.is_cpu() ? empty_result(sizes, parameter.scalar_type())
                            : parameter.new_empty(sizes);
}

/// For a float32 table on the CPU. Most rows occur once, and are only copied.
SparseRows merge_table_rows(std::span<const SparseRows> terms, const at::Tensor& table) {
  const int64_t width = c10::multiply_integers(table.sizes().slice(1));
  std::vector<std::pair<int64_t, const float*>> rows;
  for (const auto& [indices, values] : terms) {
    const auto* index = indices.const_data_ptr<int64_t>();
    const auto* row = values.const_data_ptr<float>();
    for (int64_t k = 0; k < indices.numel(); ++k) rows.emplace_back(index[k], row + k * width);
  }
  // Stable, so that all ranks add in one order.
  std::ranges::stable_sort(rows, {}, [](const auto& row) { return row.first; });
  const auto is_first = [&](size_t k) { return k == 0 || rows[k].first != rows[k - 1].first; };
  int64_t count = 0;
  for (size_t k = 0; k < rows.size(); ++k) count += is_first(k) ? 1 : 0;
  SparseRows merged{table.new_empty({1, count}, at::kLong), new_values(table, 1, count)};
  auto* indices = merged.indices.mutable_data_ptr<int64_t>();
  auto* values = merged.values.mutable_data_ptr<float>();
  int64_t last = -1;
  for (size_t k = 0; k < rows.size(); ++k) {
    const auto [index, row] = rows[k];
    if (is_first(k)) {
      indices[++last] = index;
      std::copy_n(row, width, values + last * width);
    } else {
      float* sum = values + last * width;
      std::transform(row, row + width, sum, sum, std::plus());
    }
  }
  return merged;
}

/// A sparse optimizer makes about ten temporaries of a gradient's size, which glibc would return to
/// the kernel, and fault in again, at every step. It keeps twice the largest block that it has seen
/// freed, if that was under 32 MiB, so it is shown one. None of its pages is touched.
void keep_room_for_temporaries(size_t gradient_bytes) {
  static std::atomic<size_t> shown = 0;
  const size_t bytes = std::min(8 * gradient_bytes, size_t{30} << 20);
  if (bytes <= shown) return;
  shown = bytes;
  const c10::DataPtr block = c10::GetCPUAllocator()->allocate(bytes);
}

at::Tensor as_gradient(const SparseRows& rows, const at::Tensor& parameter, bool is_coalesced) {
  return at::_sparse_coo_tensor_unsafe(rows.indices, rows.values, parameter.sizes(),
                                       parameter.options().layout(c10::kSparse), is_coalesced);
}

/// Their sum, in new contiguous tensors, with each index once and in order.
SparseRows merge_rows(std::span<const SparseRows> terms, const at::Tensor& parameter) {
  if (parameter.is_cpu() && parameter.scalar_type() == at::kFloat && terms[0].indices.size(0) == 1)
    return merge_table_rows(terms, parameter);
  std::vector<at::Tensor> indices;
  std::vector<at::Tensor> values;
  for (const SparseRows& term : terms) {
    indices.push_back(term.indices);
    values.push_back(term.values);
  }
  const at::Tensor sum =
      as_gradient({at::cat(indices, 1), at::cat(values)}, parameter, false).coalesce();
  return {sum._indices().contiguous(), sum._values().contiguous()};
}

}  // namespace

void average_sparse_gradients(Group& group, const std::vector<const Parameter*>& parameters) {
  if (parameters.empty()) return;
  const Unobserved unobserved;
  const std::string what =
      str("backward(), with the sparse gradient of '", parameters[0]->name, "'");
  const at::Tensor size = at::empty({}, at::dtype(at::kLong)).fill_(group.size());
  std::vector<SparseRows> own(parameters.size());
  std::vector<int64_t> shapes(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& gradient = parameters[i]->tensor.grad();
    if (!gradient.defined()) continue;
    const SparseRows given{gradient._indices().contiguous(), gradient._values().contiguous()};
    own[i] = merge_rows({&given, 1}, parameters[i]->tensor);
    own[i].values.div_(size);
    shapes[i] = own[i].indices.size(1) * kMostDims + own[i].indices.size(0);
  }
  const std::vector<int64_t> all_shapes = gather_numbers(group, what, shapes);

  std::vector<std::vector<SparseRows>> terms(parameters.size());  // In the order of the ranks.
  std::vector<Message> messages;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& parameter = parameters[i]->tensor;
    for (int rank = 0; rank < group.size(); ++rank) {
      const int64_t dims = all_shapes[rank * parameters.size() + i] % kMostDims;
      const int64_t count = all_shapes[rank * parameters.size() + i] / kMostDims;
      if (rank != group.rank() && own[i].values.defined()) {
        messages.push_back(Message::to(rank, own[i].indices));
        messages.push_back(Message::to(rank, own[i].values));
      }
      if (dims == 0) continue;
      require(terms[i].empty() || terms[i][0].indices.size(0) == dims, "the ranks' gradients of '",
              parameters[i]->name, "' are sparse in different numbers of dimensions");
      if (rank == group.rank()) {
        terms[i].push_back(own[i]);
        continue;
      }
      const SparseRows& rows = terms[i].emplace_back(SparseRows{
          parameter.new_empty({dims, count}, at::kLong), new_values(parameter, dims, count)});
      messages.push_back(Message::from(rank, rows.indices));
      messages.push_back(Message::from(rank, rows.values));
    }
  }
  group.exchange(what, messages);
  for (size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& parameter = parameters[i]->tensor;
    if (terms[i].empty()) continue;
    const SparseRows mean = merge_rows(terms[i], parameter);
    parameter.mutable_grad() = as_gradient(mean, parameter, true);
    if (parameter.is_cpu()) keep_room_for_temporaries(mean.values.nbytes());
  }
}

}  // namespace strop::distributed
