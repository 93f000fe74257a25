#include "distributed/sparse_mean.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

namespace strop::distributed {
namespace {

/// One rank's gradient of one parameter.
struct SparseRows {
  at::Tensor indices;
  at::Tensor values;
};

at::Tensor sum_of_rows(std::span<const SparseRows> ranks, c10::IntArrayRef sizes) {
  if (ranks.size() == 1) {
    const auto& [indices, values] = ranks[0];
    return at::_sparse_coo_tensor_unsafe(indices, values, sizes,
                                         values.options().layout(c10::kSparse), true);
  }
  // Adding coalesced tensors merges them, with no sorting.
  const size_t half = ranks.size() / 2;
  return sum_of_rows(ranks.first(half), sizes).add(sum_of_rows(ranks.subspan(half), sizes));
}

}  // namespace

void average_sparse_gradients(Group& group, const std::vector<const Parameter*>& parameters) {
  if (parameters.empty()) return;
  const Unobserved unobserved;
  const std::string what =
      str("backward(), with the sparse gradient of '", parameters[0]->name, "'");
  const at::Tensor size = at::empty({}, at::dtype(at::kLong)).fill_(group.size());
  std::vector<SparseRows> own(parameters.size());
  // How many dimensions are sparse, which is 0 for no gradient, and how many rows there are.
  const at::Tensor shapes = at::zeros({std::ssize(parameters), 2}, at::dtype(at::kLong));
  for (size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& gradient = parameters[i]->tensor.grad();
    if (!gradient.defined()) continue;
    const at::Tensor merged = gradient.detach().coalesce();
    own[i] = {merged._indices().contiguous(), merged._values().div(size).contiguous()};
    shapes.accessor<int64_t, 2>()[i][0] = merged.sparse_dim();
    shapes.accessor<int64_t, 2>()[i][1] = merged._nnz();
  }
  const at::Tensor all_shapes = group.all_gather(what, shapes);
  const auto shape = all_shapes.accessor<int64_t, 3>();

  std::vector<std::vector<SparseRows>> terms(parameters.size());  // In the order of the ranks.
  std::vector<Message> messages;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& parameter = parameters[i]->tensor;
    for (int rank = 0; rank < group.size(); ++rank) {
      const int64_t dims = shape[rank][i][0];
      const int64_t count = shape[rank][i][1];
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
      std::vector<int64_t> sizes = parameter.sizes().slice(dims).vec();
      sizes.insert(sizes.begin(), count);
      const SparseRows& rows = terms[i].emplace_back(
          SparseRows{parameter.new_empty({dims, count}, at::kLong), parameter.new_empty(sizes)});
      messages.push_back(Message::from(rank, rows.indices));
      messages.push_back(Message::from(rank, rows.values));
    }
  }
  group.exchange(what, messages);
  for (size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& parameter = parameters[i]->tensor;
    if (!terms[i].empty())
      parameter.mutable_grad() = sum_of_rows(terms[i], parameter.sizes()).coalesce();
  }
}

}  // namespace strop::distributed
