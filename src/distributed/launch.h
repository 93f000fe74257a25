#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

// A launch is described by the environment, in torchrun's variables.
namespace strop::distributed {

/// Empty if it is not set.
std::string variable(const char* name);
/// Throws unless it is set, to a number that is not negative.
int number_in(const char* name);

/// Whether something has made this process one of several.
bool is_launched();
/// Where the ranks of `LocalRanks` meet. Empty in any other launch, which has a TCP store.
std::string store_file();
/// A rank calls these just before and after it joins the others.
void prepare_to_join();
void note_joined();

/// Makes this process rank 0, and starts the others by running its command again. They listen on
/// loopback only.
class LocalRanks {
 public:
  /// The others start in `folder`. Returns once all are about to join, and throws if one never is.
  LocalRanks(int count, const std::string& folder, double timeout_s);
  LocalRanks(const LocalRanks&) = delete;
  LocalRanks& operator=(const LocalRanks&) = delete;
  ~LocalRanks();

  /// Each rank's share of the cores, or zero if the user has chosen a number.
  int threads() const { return threads_; }
  /// What it has added to this process's environment.
  std::map<std::string, std::string> variables() const;
  /// For the others to end; if this rank `has_failed`, they get a few seconds. Says which failed.
  std::string wait(bool has_failed);

 private:
  void start(int count, const std::string& folder, double timeout_s);
  /// Forgets the ranks that have ended, and notes the first that has failed.
  void reap();
  void kill_all();

  std::vector<std::pair<int, pid_t>> running_;
  std::string failure_;
  std::filesystem::path scratch_;
  pid_t process_;
  int count_;
  int threads_ = 0;
};

}  // namespace strop::distributed
