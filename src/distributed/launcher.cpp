#include "distributed/launcher.h"

#include <ATen/Parallel.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <fstream>
#include <optional>

#include "base/error.h"
#include "base/quota.h"

namespace strop::distributed {
namespace {

class Environment {
 public:
  using Names = std::initializer_list<const char*>;

  explicit Environment(Variables variables) : variables_(std::move(variables)) {}
  static Variables of_process() {
    Variables all;
    for (char** each = environ; *each != nullptr; ++each) {
      const std::string_view setting = *each;
      if (const size_t sign = setting.find('='); sign != std::string_view::npos)
        all.emplace(setting.substr(0, sign), setting.substr(sign + 1));
    }
    return all;
  }

  bool has(const char* name) const { return !text({name}).empty(); }
  /// Of the first of these that is set.
  std::string text(Names names) const {
    for (const char* name : names) {
      const auto found = variables_.find(name);
      if (found != variables_.end() && !found->second.empty()) return found->second;
    }
    return "";
  }
  std::optional<int64_t> number(Names names) const {
    const auto* name = std::ranges::find_if(names, [&](const char* each) { return has(each); });
    if (name == names.end()) return std::nullopt;
    const std::string digits = text({*name});
    int64_t value = -1;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), value).ptr;
    require(value >= 0 && *end == '\0', *name, " must be set to a number, not '", digits, "'");
    return value;
  }

 private:
  Variables variables_;
};

/// What a launcher has told one of its tasks. A count that it has not told is zero.
struct LaunchedTask {
  std::string launcher;
  int64_t rank = 0;
  int64_t size = 0;
  std::optional<int64_t> local_rank;
  int64_t local_size = 0;
  std::optional<int64_t> node;
  int64_t nodes = 0;
  std::string first_host;
  int64_t port = 0;
};

/// Of a SLURM host list, such as "rack[1-2]-gpu[007,010-012],login".
std::string first_host_in(std::string_view list) {
  std::string host;
  for (size_t at = 0; at < list.size() && list[at] != ',' && list[at] != ' '; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    const size_t digits = list.find_first_not_of("0123456789", ++at);
    const size_t close = list.find(']', at);
    require(close != std::string_view::npos && digits > at, "SLURM's list of nodes, '", list,
            "', cannot be read; set MASTER_ADDR to the address of rank 0's machine");
    host += list.substr(at, digits - at);
    at = close;
  }
  return host;
}

/// From SLURM's counts for all nodes, such as "4(x2),3". Zero if they do not tell.
int64_t tasks_on(int64_t node, const std::string& counts) {
  std::istringstream in(counts);
  for (int64_t tasks = 0; in >> tasks; in.ignore()) {
    int64_t nodes = 1;
    if (in.peek() == '(') (in.ignore(2) >> nodes).ignore();
    if (node < nodes) return tasks;
    node -= nodes;
  }
  return 0;
}

/// One of 10,000 ports, below those that Linux hands out by itself.
int64_t port_for(uint64_t job) { return 15000 + static_cast<int64_t>(job % 10000); }

bool has_terminal() {
  const int terminal = open("/dev/tty", O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
  return terminal >= 0 && close(terminal) == 0;
}

/// A batch script and the shell of an interactive allocation are told that they are task 0 too,
/// though no other task runs what they start.
bool is_task_of_srun(const Environment& env) {
  constexpr int64_t kFirstReservedStep = 0xfffffff0;
  const auto rank = env.number({"SLURM_PROCID"});
  if (rank != 0) return rank.has_value();
  const std::string step = env.text({"SLURM_STEP_ID", "SLURM_STEPID"});
  if (step.empty() ? !env.has("SLURM_STEP_NUM_TASKS")
                   : step.starts_with('-') ||
                         env.number({"SLURM_STEP_ID", "SLURM_STEPID"}) >= kFirstReservedStep)
    return false;
  const std::string name = env.text({"SLURM_JOB_NAME"});
  if (name != "bash" && name != "interactive" && !env.has("SLURM_PTY_PORT")) return true;
  // An srun that is typed into such a shell passes all that on, but not the terminal.
  const auto task = env.number({"SLURM_TASK_PID"});
  return task && (task == getpid() || !has_terminal());
}

LaunchedTask task_of_srun(const Environment& env) {
  LaunchedTask task{
      .launcher = "srun",
      .rank = env.number({"SLURM_PROCID"}).value_or(0),
      .size = env.number({"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS"}).value_or(1),
      .local_rank = env.number({"SLURM_LOCALID"}),
      .node = env.number({"SLURM_NODEID"}),
      .nodes =
          env.number({"SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES"}).value_or(0)};
  const std::string hosts =
      env.text({"SLURM_STEP_NODELIST", "SLURM_NODELIST", "SLURM_JOB_NODELIST"});
  if (task.nodes == 0 && !hosts.empty() && hosts.find_first_of("[, ") == std::string::npos &&
      task.node.value_or(0) == 0)
    task.nodes = 1;
  if (!env.has("MASTER_ADDR")) task.first_host = first_host_in(hosts);
  const std::string counts = env.text({"SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"});
  task.local_size = task.nodes == 1  ? task.size
                    : counts.empty() ? env.number({"SLURM_NTASKS_PER_NODE"}).value_or(0)
                                     : tasks_on(task.node.value_or(0), counts);
  // The steps of one job may run side by side.
  task.port = port_for(env.number({"SLURM_JOB_ID", "SLURM_JOBID"}).value_or(0) +
                       1009 * env.number({"SLURM_STEP_ID", "SLURM_STEPID"}).value_or(0));
  return task;
}

/// The process that has started the tasks of this machine, even if a shell stands in between.
pid_t starter(const Environment& env) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  const auto socket = static_cast<int>(env.number({"PMI_FD"}).value_or(-1));
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 ? peer.pid : getppid();
}

/// The names of the rank, the size, the local rank and the local size.
using TaskNames = std::array<const char*, 4>;

LaunchedTask task_of_mpi(const Environment& env, const TaskNames& names) {
  constexpr int64_t kTorchPort = 29500;
  LaunchedTask task{.launcher = "mpirun",
                    .rank = env.number({names[0]}).value_or(0),
                    .size = env.number({names[1]}).value_or(0),
                    .local_rank = env.number({names[2]}),
                    .local_size = env.number({names[3]}).value_or(0)};
  const std::string job = env.text({"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PALS_APID"});
  const auto allocation = env.number({"SLURM_JOB_ID", "LSB_JOBID"});
  task.port = !job.empty()                   ? port_for(std::hash<std::string>()(job))
              : task.local_size == task.size ? port_for(starter(env))
              : allocation                   ? port_for(*allocation)
                                             : kTorchPort;
  if (env.has("JSM_NAMESPACE_RANK")) {
    task.launcher = "jsrun";
    std::ifstream hosts(env.text({"LSB_DJOB_RANKFILE"}));
    if (std::string launch_node; hosts >> launch_node) hosts >> task.first_host;
  } else if (!env.has("MASTER_ADDR")) {
    task.first_host = first_host_in(env.text({"SLURM_JOB_NODELIST", "SLURM_NODELIST"}));
  }
  return task;
}

/// The innermost launcher's word counts: mpirun starts its daemons with srun, and srun sets PMI's
/// rank too.
std::optional<LaunchedTask> launched_task(const Environment& env) {
  constexpr std::array<TaskNames, 4> kBeforeSrun{{
      {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
       "OMPI_COMM_WORLD_LOCAL_SIZE"},
      {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK",
       "MV2_COMM_WORLD_LOCAL_SIZE"},
      {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
      {"JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK",
       "JSM_NAMESPACE_LOCAL_SIZE"},
  }};
  for (const TaskNames& names : kBeforeSrun) {
    const bool may_be_srun = std::string_view(names[0]) == "PMI_RANK" && !env.has(names[2]);
    if (env.has(names[0]) && env.has(names[1]) && !may_be_srun) return task_of_mpi(env, names);
  }
  const bool has_pmi = env.has("PMI_RANK") && env.has("PMI_SIZE");
  if (is_task_of_srun(env)) {
    LaunchedTask task = task_of_srun(env);
    if (!has_pmi || env.number({"PMI_SIZE"}) == task.size) return task;
  }
  if (!has_pmi) return std::nullopt;
  return task_of_mpi(env, {"PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"});
}

bool has_rank(const Environment& env) { return env.has("RANK") && env.has("WORLD_SIZE"); }

}  // namespace

Variables launcher_variables(const Variables& environment) {
  const Environment env(environment);
  const auto task = has_rank(env) ? std::nullopt : launched_task(env);
  if (!task) return {};
  require(task->rank < task->size, task->launcher, " says that this is task ", task->rank,
          " of only ", task->size);
  if (task->size == 1) return {};
  const bool is_one_machine = task->local_size == task->size;
  Variables variables = {{"RANK", str(task->rank)},
                         {"WORLD_SIZE", str(task->size)},
                         {"LOCAL_RANK", str(task->local_rank.value_or(task->rank))}};
  if (task->local_size > 0) variables["LOCAL_WORLD_SIZE"] = str(task->local_size);
  if (task->node || is_one_machine) variables["GROUP_RANK"] = str(task->node.value_or(0));
  if (task->nodes > 0) variables["GROUP_WORLD_SIZE"] = str(task->nodes);
  if (!env.has("MASTER_PORT")) variables["MASTER_PORT"] = str(task->port);
  if (!env.has("MASTER_ADDR")) {
    require(is_one_machine || !task->first_host.empty(), task->launcher, " has started ",
            task->size, " tasks, and does not tell them where rank 0 runs; set MASTER_ADDR to ",
            "that machine's address for all of them");
    variables["MASTER_ADDR"] = is_one_machine ? "127.0.0.1" : task->first_host;
  }
  if (is_one_machine && !env.has("GLOO_SOCKET_IFNAME")) variables["GLOO_SOCKET_IFNAME"] = "lo";
  if (task->local_size > 1 && !env.has("OMP_NUM_THREADS")) {
    // The launcher may have bound each task to its share already.
    const int64_t share = std::max<int64_t>(sysconf(_SC_NPROCESSORS_ONLN) / task->local_size, 1);
    variables["OMP_NUM_THREADS"] =
        str(std::min<int64_t>({share, usable_processors(), at::get_num_threads()}));
  }
  return variables;
}

Variables adopt_launcher() {
  Variables variables = launcher_variables(Environment::of_process());
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  if (variables.contains("OMP_NUM_THREADS"))
    at::set_num_threads(std::stoi(variables["OMP_NUM_THREADS"]));
  return variables;
}

int machine_of(int rank, const std::vector<std::string>& hosts,
               const std::vector<int>& local_ranks) {
  int found = 0;
  for (int other = 0, machines = 0; other <= rank; ++other) {
    if (local_ranks.at(other) != 0) continue;
    if (hosts.at(other) == hosts.at(rank)) found = machines;
    ++machines;
  }
  return found;
}

std::string launch_mismatch(int size, int devices, int nodes) {
  const Environment env(Environment::of_process());
  if (size == 1 && !has_rank(env) && devices <= 1 && nodes <= 1) {
    if (env.number({"SLURM_NTASKS"}).value_or(1) == 1 || launched_task(env)) return "";
    return str("this SLURM job has ", env.text({"SLURM_NTASKS"}),
               " tasks, but the program runs alone; start it with srun to use them");
  }
  const int64_t local = env.number({"LOCAL_WORLD_SIZE"}).value_or(0);
  const int64_t machines =
      env.number({"GROUP_WORLD_SIZE"}).value_or(local > 0 && size % local == 0 ? size / local : 0);
  const bool wrong_devices =
      devices > 0 && (local > 0 ? devices != local : int64_t{devices} * std::max(nodes, 1) != size);
  const bool wrong_nodes = nodes > 0 && (machines > 0 ? nodes != machines : nodes > size);
  if (!wrong_devices && !wrong_nodes) return "";
  return str(
      wrong_devices ? str("devices=", devices) : "", wrong_devices && wrong_nodes ? " and " : "",
      wrong_nodes ? str("num_nodes=", nodes) : "", wrong_devices && wrong_nodes ? " are" : " is",
      " ignored: the launcher has started ", size, size == 1 ? " rank" : " ranks",
      machines > 0 ? str(" on ", machines, machines == 1 ? " machine" : " machines") : "",
      local > 0 && local != size ? str(", ", local, " on this one") : "");
}

}  // namespace strop::distributed
