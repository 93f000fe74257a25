#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>
#include <vector>

#include "distributed/launcher.h"

// A launch is described by the environment, in torchrun's variables.
namespace strop::distributed {

/// Empty if it is not set.
std::string variable(const char* name);
/// Throws unless it is set, to a number that is not negative.
int number_in(const char* name);

/// Whether something has made this process one of several. It adopts a launcher's variables.
bool is_launched();
/// Where the ranks of one machine's `LocalRanks` meet. Empty in any other launch, which has a TCP
/// store.
std::string store_file();
/// A rank calls these just before and after it joins the others.
void prepare_to_join();
void note_joined();

/// For the `local`th of `count` ranks that Strop starts on this machine, with the folder `scratch`
/// for them to share. Of several `nodes`, this machine is the one that NODE_RANK says.
Variables local_variables(int local, int count, int nodes, const std::string& scratch);

/// Makes this process its machine's first rank, and starts the others by running its command again.
/// On one machine, they listen on loopback only.
class LocalRanks {
 public:
  /// The others start in `folder`. Returns once all are about to join, and throws if one never is.
  LocalRanks(int count, const std::string& folder, double timeout_s, int nodes = 1);
  LocalRanks(const LocalRanks&) = delete;
  LocalRanks& operator=(const LocalRanks&) = delete;
  ~LocalRanks();

  /// Each rank's share of the cores, or zero if the user has chosen a number.
  int threads() const { return threads_; }
  /// What it has added to this process's environment.
  const Variables& variables() const { return variables_; }
  /// For the others to end; if this rank `has_failed`, they get a few seconds. Says which failed.
  std::string wait(bool has_failed);

 private:
  void start(int count, const std::string& folder, double timeout_s, int nodes);
  /// Forgets the ranks that have ended, and notes the first that has failed.
  void reap();
  void kill_all();

  std::vector<std::pair<int, pid_t>> running_;
  std::string failure_;
  std::filesystem::path scratch_;
  pid_t process_;
  Variables variables_;
  int threads_ = 0;
};

}  // namespace strop::distributed
