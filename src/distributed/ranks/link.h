#pragma once

#include <array>
#include <deque>
#include <mutex>

#include "distributed/ranks/group.h"

namespace strop::distributed {

uint64_t hash_of(std::string_view text);

/// What a rank tells all others as it starts a round.
struct Notice {
  uint64_t hash;  ///< Of all of `what`.
  int64_t number;
  Request request;
  bool is_idle;     ///< It will do whatever the others request.
  bool has_number;  ///< Which an idle rank could not know, so the round is then made again.
  std::array<char, 112> what;
};

/// One call of a group, on this rank.
struct Round {
  const Notice& notice(int rank) const {
    return static_cast<const Notice*>(notices.const_data_ptr())[rank];
  }
  /// Of the first rank that is not idle, or -1.
  int leader() const;
  bool has_idle_rank() const;

  std::string what;
  double timeout_s;
  at::Tensor notices;  ///< A row for each rank.
  std::vector<Transport::Work> notice_works;
  std::vector<Transport::Work> works;
};

/// What all the groups over one transport share, so that their calls fall into one order.
class Link {
 public:
  explicit Link(std::unique_ptr<Transport> transport);

  const Transport& transport() const { return *transport_; }
  std::string failure();
  /// By rank.
  std::vector<int64_t> sent_bytes();

  /// `summed` may be undefined.
  std::shared_ptr<Round> start(const std::string& what, std::optional<int64_t> number,
                               double timeout_s, const std::vector<Message>& messages,
                               const at::Tensor& summed);
  /// Earlier rounds' notices are read first: the first disagreement is the one that explains.
  void wait(const std::shared_ptr<Round>& round);

  /// It goes with the next round.
  void ask(const Request& request);
  /// See `Group::await_request`.
  Request await_request(const std::string& what, double timeout_s);

 private:
  std::shared_ptr<Round> announce(const std::string& what, Notice notice, double timeout_s);
  void send(Round& round, std::span<const Message> messages, uint64_t key,
            std::vector<Transport::Work>& works);
  void attempt(Round& round, FunctionRef<void()> step);
  void read_notices(const std::shared_ptr<Round>& round);
  void wait(const Round& round, std::vector<Transport::Work>& works);
  void compare(const Round& round);
  [[noreturn]] void lose(const Round& round, int peer, const std::exception& error);
  [[noreturn]] void end(std::string reason);

  std::unique_ptr<Transport> transport_;
  int process_;
  std::mutex mutex_;
  uint64_t count_ = 0;
  std::vector<int64_t> sent_bytes_;
  Request request_;
  std::shared_ptr<Round> requested_;  // Its notices have come, and its messages are still to start.
  // The transport may write to their tensors at any time, so after a failure they stay for good.
  std::deque<std::shared_ptr<Round>> unfinished_;
  std::string failure_;
};

}  // namespace strop::distributed
