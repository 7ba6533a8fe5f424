#pragma once

#include <optional>
#include <string>
#include <vector>

// How processes become ranks.
namespace sluice::ranks {

// This process's rank, if mpirun or `srun --mpi=pmix` has started it.
std::optional<int> launched_rank();

// Runs this program under mpirun as `count` ranks on this machine, and returns their exit status. SIGINT and SIGTERM go
// to rank 0, and the ranks end with this process.
int launch(int count, const std::vector<std::string>& arguments);

// For a launched rank, before it starts a thread: hides the other ranks' GPUs, and leaves signals to rank 0.
void become_rank();

}  // namespace sluice::ranks
