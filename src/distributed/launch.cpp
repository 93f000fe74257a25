#include "distributed/launch.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <charconv>
#include <chrono>
#include <csignal>
#include <cstring>
#include <fstream>
#include <thread>

#include "base/error.h"
#include "base/quota.h"

namespace strop::distributed {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFolder = "STROP_LAUNCH";

class Stopwatch {
 public:
  /// Sleeps for a moment, and gives the seconds so far.
  double pause() const {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

fs::path sign_of(const fs::path& folder, int rank) { return folder / str("ready-", rank); }

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  return pointers;
}

pid_t run_again(const std::string& folder, const Variables& variables) {
  std::vector<std::string> words;
  std::ifstream command("/proc/self/cmdline");
  for (std::string word; std::getline(command, word, '\0');) words.push_back(word);
  std::vector<std::string> settings;
  for (char** each = environ; *each != nullptr; ++each) {
    if (!variables.contains({*each, std::strcspn(*each, "=")})) settings.emplace_back(*each);
  }
  for (const auto& [name, value] : variables) settings.push_back(str(name, "=", value));
  const std::string program = fs::read_symlink("/proc/self/exe");
  const std::vector<char*> arguments = pointers_to(words);
  const std::vector<char*> environment = pointers_to(settings);
  const pid_t child = fork();
  require(child >= 0, "a rank could not be started: ", std::generic_category().message(errno));
  if (child > 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // Until it joins, nothing else would tell it.
  const int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
  if (dup2(nothing, STDIN_FILENO) >= 0 && chdir(folder.c_str()) == 0)
    execve(program.c_str(), arguments.data(), environment.data());
  _exit(127);
}

}  // namespace

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

int number_in(const char* name) {
  const std::string text = variable(name);
  int number = -1;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  require(number >= 0 && *end == '\0', name, " must be set to a number, not '", text, "'");
  return number;
}

bool is_launched() {
  adopt_launcher();
  return !variable("RANK").empty() && !variable("WORLD_SIZE").empty();
}

std::string store_file() {
  const std::string folder = variable(kFolder);
  return folder.empty() || variable("GROUP_WORLD_SIZE") != "1" ? "" : folder + "/store";
}

void prepare_to_join() {
  if (variable(kFolder).empty() || number_in("LOCAL_RANK") == 0) return;
  const std::ofstream sign(sign_of(variable(kFolder), number_in("RANK")));
}

void note_joined() {
  if (!variable(kFolder).empty() && number_in("LOCAL_RANK") > 0) prctl(PR_SET_PDEATHSIG, 0);
}

Variables local_variables(int local, int count, int nodes, const std::string& scratch) {
  for (const char* name : {"NODE_RANK", "MASTER_ADDR", "MASTER_PORT"}) {
    require(nodes == 1 || !variable(name).empty(), "num_nodes is ", nodes, ", and ", name,
            " is not set; use torchrun, srun or mpirun, or start the program on each machine with ",
            "NODE_RANK, MASTER_ADDR and MASTER_PORT");
  }
  const int node = nodes == 1 ? 0 : number_in("NODE_RANK");
  require(node < nodes, "NODE_RANK is ", node, ", and num_nodes only ", nodes);
  Variables variables = {{"RANK", str(node * count + local)},
                         {"LOCAL_RANK", str(local)},
                         {"WORLD_SIZE", str(nodes * count)},
                         {"LOCAL_WORLD_SIZE", str(count)},
                         {"GROUP_RANK", str(node)},
                         {"GROUP_WORLD_SIZE", str(nodes)},
                         {kFolder, scratch}};
  if (nodes == 1) variables["GLOO_SOCKET_IFNAME"] = variables["NCCL_SOCKET_IFNAME"] = "lo";
  if (variable("OMP_NUM_THREADS").empty())
    variables["OMP_NUM_THREADS"] = str(std::max(usable_processors() / count, 1));
  return variables;
}

LocalRanks::LocalRanks(int count, const std::string& folder, double timeout_s, int nodes)
    : process_(getpid()) {
  std::string pattern = fs::temp_directory_path() / "strop-XXXXXX";
  require(mkdtemp(pattern.data()) != nullptr, pattern, ": ",
          std::generic_category().message(errno));
  scratch_ = pattern;
  try {
    variables_ = local_variables(0, count, nodes, scratch_);
    start(count, folder, timeout_s, nodes);
  } catch (const std::exception&) {
    kill_all();
    throw;
  }
  for (const auto& [name, value] : variables_) setenv(name.c_str(), value.c_str(), 1);
  if (variables_.contains("OMP_NUM_THREADS")) threads_ = number_in("OMP_NUM_THREADS");
}

LocalRanks::~LocalRanks() {
  if (getpid() == process_) kill_all();
}

void LocalRanks::start(int count, const std::string& folder, double timeout_s, int nodes) {
  const int first = std::stoi(variables_.at("RANK"));
  for (int local = 1; local < count; ++local) {
    running_.emplace_back(first + local,
                          run_again(folder, local_variables(local, count, nodes, scratch_)));
  }
  const Stopwatch watch;
  for (int rank = first + 1; rank < first + count; ++rank) {
    while (!fs::exists(sign_of(scratch_, rank))) {
      reap();
      require(std::ssize(running_) == count - 1, failure_.empty() ? "a rank ended" : failure_,
              " before it reached launch()");
      require(watch.pause() < timeout_s, "rank ", rank, " did not reach launch() in ", timeout_s,
              " s");
    }
  }
}

void LocalRanks::reap() {
  std::erase_if(running_, [&](const auto& each) {
    int status = 0;
    if (waitpid(each.second, &status, WNOHANG) == 0) return false;
    if (status != 0 && failure_.empty()) {
      failure_ = WIFSIGNALED(status)
                     ? str("rank ", each.first, " was killed by signal ", WTERMSIG(status))
                     : str("rank ", each.first, " ended with status ", WEXITSTATUS(status));
    }
    return true;
  });
}

void LocalRanks::kill_all() {
  for (const auto& [rank, process] : running_) {
    kill(process, SIGKILL);
    waitpid(process, nullptr, 0);
  }
  running_.clear();
  std::error_code ignored;
  fs::remove_all(scratch_, ignored);
}

std::string LocalRanks::wait(bool has_failed) {
  constexpr double kGraceSeconds = 5;  // For the others to tell of their own errors.
  Stopwatch watch;
  for (reap(); !running_.empty() && watch.pause() < kGraceSeconds; reap()) {
    if (!has_failed && failure_.empty()) watch = {};
  }
  kill_all();
  return failure_;
}

}  // namespace strop::distributed
