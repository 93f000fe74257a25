#include "distributed/ranks/group.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <cstring>
#include <map>
#include <mutex>

#include "distributed/internals.h"
#include "distributed/launch.h"
#include "distributed/ranks/link.h"

namespace strop::distributed {
namespace {

constexpr const char* kEnd = "the end of its program";

at::Tensor bytes_of(std::string_view text) {
  at::Tensor bytes = at::empty({std::ssize(text)}, at::dtype(at::kByte));
  if (!text.empty()) std::memcpy(bytes.mutable_data_ptr(), text.data(), text.size());
  return bytes;
}

std::string text_of(const at::Tensor& bytes) {
  return {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()};
}

at::Tensor plain(const at::Tensor& tensor) {
  require(tensor.layout() == c10::kStrided && !tensor.is_meta(),
          "only dense tensors with values can be sent to other ranks");
  return tensor.detach().resolve_conj().resolve_neg().contiguous();
}

std::string with_type(const std::string& what, const at::Tensor& tensor) {
  return strop::str(what, " of ", tensor.scalar_type(), tensor.sizes());
}

/// Never destroyed: ranks must count their rounds alike, whenever each lets go of its groups.
std::shared_ptr<Link> link_for(const std::string& name,
                               FunctionRef<std::unique_ptr<Transport>()> open) {
  static std::mutex mutex;
  static auto& links = *new std::map<std::string, std::shared_ptr<Link>>();
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Link>& link = links[name];
  if (!link || !link->transport().is_open()) link = std::make_shared<Link>(open());
  return link;
}

}  // namespace

Milliseconds milliseconds_of(double seconds) {
  constexpr double kYear = 365 * 24 * 3600;
  return Milliseconds(static_cast<int64_t>(std::ceil(std::min(seconds, kYear) * 1000)));
}

void Exchange::wait() {
  if (round_) link_->wait(round_);
  round_.reset();
}

Group::Group() = default;

Group::Group(std::shared_ptr<Link> link, double timeout_s)
    : rank_(link->transport().rank()),
      size_(link->transport().size()),
      shards_(size_),
      timeout_s_(timeout_s) {
  if (size_ > 1) link_ = std::move(link);
}

Group::Group(const std::string& data, const std::string& control, double timeout_s)
    : Group(link_for(str(data, "/", control), [&] { return Transport::named(data, control); }),
            timeout_s) {}

std::shared_ptr<Group> Group::of_launch(double timeout_s) {
  require(timeout_s > 0, "the timeout must be positive, not ", timeout_s);
  if (!is_launched() || number_in("WORLD_SIZE") == 1) return std::make_shared<Group>();
  try {
    const auto link = link_for("", [&] { return Transport::join(milliseconds_of(timeout_s)); });
    return std::make_shared<Group>(Group(link, timeout_s));
  } catch (const std::exception& error) {
    const std::string_view cause = error.what();
    throw RankError(str("rank ", variable("RANK"),
                        " could not join the others: ", cause.substr(0, cause.find('\n'))));
  }
}

std::vector<int> Group::peers() const {
  std::vector<int> ranks;
  for (int step = 1; step < size_; ++step) ranks.push_back((rank_ + step) % size_);
  return ranks;
}

void Group::set_mesh(int replicas, int shards) {
  require(replicas > 0 && shards > 0 && int64_t{replicas} * shards == size_,
          "device_mesh must be (replicas, shards), whose product is the number of ranks: (",
          replicas, ", ", shards, ") does not make ", size_);
  shards_ = shards;
}

std::vector<int> Group::shard_peers() const {
  std::vector<int> ranks = peers();
  std::erase_if(ranks, [&](int rank) { return replica_of(rank) != replica(); });
  return ranks;
}

std::vector<int> Group::replica_peers() const {
  std::vector<int> ranks = peers();
  std::erase_if(ranks, [&](int rank) { return shard_of(rank) != shard(); });
  return ranks;
}

std::vector<int64_t> Group::sent_bytes() const {
  return link_ ? link_->sent_bytes() : std::vector<int64_t>(1);
}

void Group::connect(const std::string& what, c10::Device device) {
  const Unobserved unobserved;
  start_sum(what, at::zeros({1}, at::dtype(at::kFloat).device(device))).wait();
}

Group::Asking::Asking(const Group& group, const Request& request) : link_(group.link_.get()) {
  if (link_ != nullptr) link_->ask(request);
}

Group::Asking::~Asking() {
  if (link_ != nullptr) link_->ask({});
}

Request Group::await_request(const std::string& what) {
  return link_ ? link_->await_request(what, timeout_s_) : Request();
}

std::string Group::failure() const { return link_ ? link_->failure() : ""; }

void Group::close() {
  // Closing a socket drops what is still queued on it, and this round comes after all of that.
  timeout_s_ = std::min(timeout_s_, 2.0);
  try {
    exchange(kEnd);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the others may have more to do.
  }
}

Exchange Group::start(const std::string& what, const std::vector<Message>& messages) {
  Exchange exchange;
  exchange.link_ = link_;
  if (link_) exchange.round_ = link_->start(what, {}, timeout_s_, messages, {});
  return exchange;
}

Exchange Group::start_sum(const std::string& what, const at::Tensor& tensor) {
  Exchange exchange;
  exchange.link_ = link_;
  if (link_) exchange.round_ = link_->start(what, {}, timeout_s_, {}, tensor);
  return exchange;
}

std::vector<int64_t> Group::tell(const std::string& what, int64_t number) {
  std::vector<int64_t> numbers(size_, number);
  if (!link_) return numbers;
  const auto round = link_->start(what, number, timeout_s_, {}, {});
  link_->wait(round);
  if (round->has_idle_rank()) return tell(what, number);
  for (const int peer : peers()) numbers[peer] = round->notice(peer).number;
  return numbers;
}

at::Tensor Group::all_gather(const std::string& what, const at::Tensor& own) {
  const Unobserved unobserved;
  std::vector<int64_t> sizes = own.sizes().vec();
  sizes.insert(sizes.begin(), size_);
  at::Tensor rows = at::empty(sizes, own.options());
  rows[rank_].copy_(plain(own));
  std::vector<Message> messages;
  for (const int peer : peers()) {
    messages.push_back(Message::from(peer, rows[peer]));
    messages.push_back(Message::to(peer, rows[rank_]));
  }
  exchange(with_type(what, own), messages);
  return rows;
}

std::vector<std::string> Group::all_gather(const std::string& what, const std::string& own) {
  const Unobserved unobserved;
  const std::vector<int64_t> lengths = tell(what, std::ssize(own));
  std::vector<std::string> texts(size_);
  if (std::ranges::max(lengths) == 0) return texts;
  std::vector<at::Tensor> rows(size_, bytes_of(own));
  std::vector<Message> messages;
  for (const int peer : peers()) {
    rows[peer] = at::empty({lengths[peer]}, at::dtype(at::kByte));
    messages.push_back(Message::from(peer, rows[peer]));
    messages.push_back(Message::to(peer, rows[rank_]));
  }
  exchange(what, messages);
  std::ranges::transform(rows, texts.begin(), text_of);
  return texts;
}

void Group::broadcast(const std::string& what, const at::Tensor& tensor, int source) {
  const Unobserved unobserved;
  require(source >= 0 && source < size_, "the source must be a rank from 0 to ", size_ - 1,
          ", not ", source);
  const at::Tensor data = plain(tensor);
  std::vector<Message> messages;
  for (const int peer : peers()) {
    if (rank_ == source) messages.push_back(Message::to(peer, data));
    if (peer == source) messages.push_back(Message::from(peer, data));
  }
  exchange(str(with_type(what, tensor), " from rank ", source), messages);
  if (rank_ != source && !data.is_alias_of(tensor)) tensor.detach().copy_(data);
}

std::string Group::broadcast(const std::string& what, const std::string& text, int source) {
  const Unobserved unobserved;
  const int64_t length = tell(str(what, " from rank ", source), std::ssize(text)).at(source);
  const at::Tensor bytes =
      rank_ == source ? bytes_of(text) : at::empty({length}, at::dtype(at::kByte));
  broadcast(what, bytes, source);
  return text_of(bytes);
}

void Group::require_same(const std::string& what, const std::string& lines) {
  const auto hashes = tell(what, static_cast<int64_t>(hash_of(lines)));
  const auto odd = std::ranges::find_if(hashes, [&](int64_t hash) { return hash != hashes[0]; });
  if (odd == hashes.end()) return;
  const auto rank = static_cast<int>(odd - hashes.begin());
  std::istringstream first(broadcast(what, lines, 0));
  std::istringstream other(broadcast(what, lines, rank));
  const auto next = [](std::istream& text) {
    std::string line;
    return std::getline(text, line) ? line : "nothing more";
  };
  while (first || other) {
    const std::string expected = next(first);
    if (const std::string found = next(other); found != expected)
      throw RankError(str(what, ": the ranks' models differ: rank 0 has ", expected, " where rank ",
                          rank, " has ", found));
  }
}

void Group::together(const std::string& what, FunctionRef<void()> body) {
  try {
    body();
  } catch (const RankError&) {
    throw;
  } catch (const std::exception& error) {
    conclude(what, *error.what() != 0 ? error.what() : "it gave no reason");
    throw;
  }
  conclude(what, "");
}

void Group::conclude(const std::string& what, const std::string& failure) {
  const std::vector<std::string> reasons = all_gather(what, failure);
  for (int rank = 0; failure.empty() && rank < size_; ++rank)
    require(reasons[rank].empty(), what, " failed on rank ", rank, ": ", reasons[rank]);
}

at::Tensor total_norm(Group& group, const std::vector<at::Tensor>& slices,
                      const std::vector<at::Tensor>& whole, double order) {
  const Unobserved unobserved;
  const auto& any = slices.empty() ? whole : slices;
  if (any.empty()) return at::empty({}, at::dtype(at::kDouble)).zero_();
  const auto options = at::dtype(at::kDouble).device(any[0].device());
  const auto norms_of = [&](const std::vector<at::Tensor>& tensors) {
    std::vector<at::Tensor> norms;
    norms.reserve(tensors.size());
    for (const at::Tensor& given : tensors) {
      const at::Tensor tensor = given.is_sparse() ? given.coalesce().values() : given;
      norms.push_back(tensor.numel() > 0 ? at::linalg_vector_norm(tensor, order).to(options)
                                         : at::empty({}, options).fill_(order < 0 ? INFINITY : 0));
    }
    return norms;
  };
  std::vector<at::Tensor> norms = norms_of(whole);
  if (!slices.empty()) {
    const at::Tensor parts = group.all_gather("the norm of gradients", at::stack(norms_of(slices)));
    for (const at::Tensor& column : parts.narrow(0, 0, group.shards()).unbind(1))
      norms.push_back(at::linalg_vector_norm(column, order));
  }
  return at::linalg_vector_norm(at::stack(norms), order);
}

}  // namespace strop::distributed
