#pragma once

#include <map>
#include <string>
#include <vector>

// Each launcher tells its tasks who they are in variables of its own. These become torchrun's,
// which are all that the rest reads.
namespace strop::distributed {

using Variables = std::map<std::string, std::string>;

/// torchrun's variables for a task that srun, mpirun or jsrun has started. There are none if it is
/// the only task, or has torchrun's already. Throws if rank 0's address cannot be known.
Variables launcher_variables(const Variables& environment);
/// Adds those to this process's environment, gives it its share of the cores, and returns them.
Variables adopt_launcher();

/// The number of a rank's machine, which MPI does not tell, from all ranks' hosts and local ranks.
int machine_of(int rank, const std::vector<std::string>& hosts,
               const std::vector<int>& local_ranks);

/// A warning if the `size` ranks that run are not the ones that the program or its SLURM job has
/// asked for, and otherwise nothing. `devices` and `nodes` are zero if the program has not said.
std::string launch_mismatch(int size, int devices, int nodes);

}  // namespace strop::distributed
