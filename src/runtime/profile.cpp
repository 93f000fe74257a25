#include "runtime/profile.h"

#include <thread>

#include "base/dotted_path.h"
#include "runtime/lock.h"

namespace strop {

void Profile::add(const Node& node, Clock::time_point start, Clock::time_point end) {
  using Seconds = std::chrono::duration<double>;
  const double seconds = Seconds(end - start).count();
  const auto lock = lock_runtime();
  by_op_[node.op] += seconds;
  by_path_[node.path] += seconds;
  if (events_.size() < kMaxEvents) {
    events_.push_back({node.op, node.path, Seconds(start - origin_).count(), seconds,
                       std::hash<std::thread::id>()(std::this_thread::get_id()) % 100'000});
  }
}

std::vector<Profile::Event> Profile::events() const {
  const auto lock = lock_runtime();
  return events_;
}

std::map<std::string, double> Profile::seconds_by_op() const {
  const auto lock = lock_runtime();
  return by_op_;
}

std::map<std::string, double> Profile::seconds_by_module(const std::string& prefix) const {
  const auto lock = lock_runtime();
  std::map<std::string, double> totals;
  for (const auto& [own, seconds] : by_path_) {
    const std::string whole = join_paths(prefix, own);
    for (std::string_view path = whole;; path = path_parent(path)) {
      totals[std::string(path)] += seconds;
      if (path.empty()) break;
    }
  }
  return totals;
}

}  // namespace strop
