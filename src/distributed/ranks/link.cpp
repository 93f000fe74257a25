#include "distributed/ranks/link.h"

#include <ATen/ops/empty.h>
#include <unistd.h>

#include "distributed/internals.h"

namespace strop::distributed {
namespace {

std::string name_of_rank(int peer) { return peer < 0 ? "another rank" : str("rank ", peer); }

}  // namespace

uint64_t hash_of(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325U;
  for (const char letter : text) hash = (hash ^ static_cast<uint8_t>(letter)) * 0x100000001b3U;
  return hash;
}

int Round::leader() const {
  for (int rank = 0; rank < notices.size(0); ++rank) {
    if (!notice(rank).is_idle) return rank;
  }
  return -1;
}

bool Round::has_idle_rank() const {
  for (int rank = 0; rank < notices.size(0); ++rank) {
    if (notice(rank).is_idle) return true;
  }
  return false;
}

Link::Link(std::unique_ptr<Transport> transport)
    : transport_(std::move(transport)), process_(getpid()), sent_bytes_(transport_->size()) {}

std::string Link::failure() {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

std::vector<int64_t> Link::sent_bytes() {
  const std::scoped_lock lock(mutex_);
  return sent_bytes_;
}

void Link::ask(const Request& request) {
  const std::scoped_lock lock(mutex_);
  request_ = request;
}

std::shared_ptr<Round> Link::start(const std::string& what, std::optional<int64_t> number,
                                   double timeout_s, const std::vector<Message>& messages,
                                   const at::Tensor& summed) {
  const std::scoped_lock lock(mutex_);
  const Unobserved unobserved;
  Notice notice{};
  notice.number = number.value_or(0);
  notice.has_number = number.has_value();
  notice.request = std::exchange(request_, {});
  std::shared_ptr<Round> round = std::exchange(requested_, nullptr);
  const uint64_t hash = round ? round->notice(round->leader()).hash : hash_of(what);
  if (!round) round = announce(what, notice, timeout_s);
  // On a device, a transfer that has no match cannot be taken back, and blocks its stream for good.
  const auto is_on_device = [](const at::Tensor& x) { return x.defined() && !x.is_cpu(); };
  if (is_on_device(summed) || std::ranges::any_of(messages, is_on_device, &Message::tensor))
    read_notices(round);
  send(*round, messages, hash + count_, round->works);
  if (summed.defined()) {
    attempt(*round, [&] {
      round->works.push_back(transport_->start_sum(summed, milliseconds_of(timeout_s)));
    });
    const int64_t size = transport_->size();  // As a ring sends it.
    sent_bytes_[(transport_->rank() + 1) % size] +=
        2 * (size - 1) * static_cast<int64_t>(summed.nbytes()) / size;
  }
  return round;
}

void Link::wait(const std::shared_ptr<Round>& round) {
  const std::scoped_lock lock(mutex_);
  read_notices(round);
  wait(*round, round->works);
  std::erase(unfinished_, round);
}

Request Link::await_request(const std::string& what, double timeout_s) {
  const std::scoped_lock lock(mutex_);
  const Unobserved unobserved;
  Notice notice{};
  notice.is_idle = true;
  const auto round = announce(what, notice, timeout_s);
  read_notices(round);
  const int leader = round->leader();
  if (leader < 0 || round->notice(leader).has_number) {
    std::erase(unfinished_, round);
  } else {
    requested_ = round;
  }
  return leader < 0 ? Request() : round->notice(leader).request;
}

std::shared_ptr<Round> Link::announce(const std::string& what, Notice notice, double timeout_s) {
  require(getpid() == process_, "a process that a rank has forked cannot take part in ", what);
  if (!failure_.empty()) throw RankError(failure_);
  const int own = transport_->rank();
  auto round = std::make_shared<Round>(what, timeout_s);
  round->notices = at::empty({transport_->size(), sizeof(Notice)}, at::dtype(at::kByte));
  notice.hash = hash_of(what);
  // The text ends at the first letter that is not ASCII, and so never inside one.
  for (size_t i = 0; i < std::min(what.size(), notice.what.size() - 1); ++i)
    notice.what[i] = static_cast<uint8_t>(what[i]) < 128 ? what[i] : '\0';
  static_cast<Notice*>(round->notices.mutable_data_ptr())[own] = notice;
  std::vector<Message> notices;
  for (int rank = 0; rank < transport_->size(); ++rank) {
    if (rank == own) continue;
    notices.push_back(Message::from(rank, round->notices[rank]));
    notices.push_back(Message::to(rank, round->notices[own]));
  }
  unfinished_.push_back(round);
  ++count_;
  send(*round, notices, 0, round->notice_works);
  return round;
}

void Link::send(Round& round, std::span<const Message> messages, uint64_t key,
                std::vector<Transport::Work>& works) {
  attempt(round, [&] { transport_->start(messages, key, works); });
  for (const Message& message : messages) {
    if (message.is_outgoing)
      sent_bytes_[message.peer] += static_cast<int64_t>(message.tensor.nbytes());
  }
}

void Link::attempt(Round& round, FunctionRef<void()> step) {
  try {
    step();
  } catch (const Error& error) {
    end(str(round.what, ": ", error.what()));
  } catch (const std::exception& error) {
    const auto& works = round.works.empty() ? round.notice_works : round.works;
    lose(round, works.empty() ? -1 : works.back().peer, error);
  }
}

void Link::read_notices(const std::shared_ptr<Round>& round) {
  if (!failure_.empty()) throw RankError(failure_);
  for (const auto& earlier : unfinished_) {
    if (!earlier->notice_works.empty()) {
      wait(*earlier, earlier->notice_works);
      compare(*earlier);
    }
    if (earlier == round) break;
  }
}

void Link::wait(const Round& round, std::vector<Transport::Work>& works) {
  const auto deadline = std::chrono::steady_clock::now() + milliseconds_of(round.timeout_s);
  for (const Transport::Work& work : works) {
    const auto left = deadline - std::chrono::steady_clock::now();
    try {
      work.wait(std::max(std::chrono::ceil<Milliseconds>(left), Milliseconds(1)));
    } catch (const std::exception& error) {
      if (std::chrono::steady_clock::now() < deadline) lose(round, work.peer, error);
      end(str("rank ", transport_->rank(), " waited ", round.timeout_s, " s for ",
              name_of_rank(work.peer), " in ", round.what,
              ", which every rank must take part in: that rank is stuck, has skipped it, or "
              "needs a longer timeout"));
    }
  }
  works.clear();
}

void Link::compare(const Round& round) {
  const int own = round.notice(transport_->rank()).is_idle ? round.leader() : transport_->rank();
  if (own < 0) return;
  const Notice& expected = round.notice(own);
  const std::string what = own == transport_->rank() ? round.what : expected.what.data();
  for (int rank = 0; rank < transport_->size(); ++rank) {
    const Notice& found = round.notice(rank);
    if (found.is_idle && expected.request.kind == Request::Kind::none) {
      end(str("rank ", own, " is at ", what, ", but rank ", rank, " has reached ",
              found.what.data(),
              ", where it stands in only for calls and training steps of the models that were "
              "given to join: do this after the block"));
    }
    if (!found.is_idle && found.hash != expected.hash) {
      end(str("rank ", own, " is at ", what, ", but rank ", rank, " is at ", found.what.data(),
              ": every rank must take part in each of these, in the same order"));
    }
  }
}

void Link::lose(const Round& round, int peer, const std::exception& error) {
  const std::string_view cause = error.what();
  end(str("rank ", transport_->rank(), " lost ", name_of_rank(peer), " in ", round.what,
          ", which every rank must take part in: that rank has died, ended or given up (",
          cause.substr(0, std::min(cause.find('\n'), cause.find(". "))), ")"));
}

void Link::end(std::string reason) {
  failure_ = std::move(reason);
  throw RankError(failure_);
}

}  // namespace strop::distributed
