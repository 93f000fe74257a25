#pragma once

#include <chrono>
#include <map>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace strop {

/// When each node ran. Safe to fill from many threads.
class Profile {
 public:
  using Clock = std::chrono::steady_clock;

  struct Event {
    std::string op;
    std::string path;
    double start;  ///< Seconds since the profile was made.
    double seconds;
    size_t thread;
  };

  /// Later events still count in the totals, but are not listed.
  static constexpr size_t kMaxEvents = 1'000'000;

  void add(const Node& node, Clock::time_point start, Clock::time_point end);

  std::vector<Event> events() const;
  std::map<std::string, double> seconds_by_op() const;
  /// A module's time includes its children's. Paths start with `prefix`; the root is "".
  std::map<std::string, double> seconds_by_module(const std::string& prefix) const;

 private:
  Clock::time_point origin_ = Clock::now();
  std::vector<Event> events_;
  std::map<std::string, double> by_op_;
  std::map<std::string, double> by_path_;
};

}  // namespace strop
