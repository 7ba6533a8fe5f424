#include "ranks/launch.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <filesystem>
#include <sstream>

#include "base/env.h"
#include "base/error.h"

namespace sluice::ranks {
namespace {

// On SIGINT or SIGTERM mpirun kills the ranks, with no time to finish their requests. So those go past it: rank 0 finds
// the launcher's process id in this variable, and tells its own by sending this signal.
constexpr const char* kLauncher = "SLUICE_LAUNCHER";
constexpr int kGreeting = SIGUSR1;

// Open MPI's settings for one machine: shared memory, and no socket that another machine can reach. A user's own win.
void choose_defaults() {
  for (const auto& [name, value] : {std::pair{"OMPI_MCA_pml", "ob1"},
                                    {"OMPI_MCA_btl", "self,vader"},
                                    {"OMPI_MCA_btl_vader_single_copy_mechanism", "none"},  // containers forbid it
                                    {"OMPI_MCA_oob_tcp_if_include", "lo"},
                                    {"OMPI_MCA_plm", "isolated"},  // or it looks for ssh
                                    {"OMPI_MCA_mpi_yield_when_idle", "1"}}) {
    if (!env(name)) set_env(name, value);
  }
}

[[noreturn]] void become_mpirun(int count, const std::vector<std::string>& arguments) {
  std::vector<std::string> words{"mpirun", "--quiet", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"};
  words.insert(words.end(), {"-n", std::to_string(count), std::filesystem::read_symlink("/proc/self/exe")});
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  prctl(PR_SET_PDEATHSIG, SIGHUP);
  execvp(pointers.front(), pointers.data());
  std::fputs("sluice: several ranks need Open MPI's mpirun: apt install openmpi-bin\n", stderr);
  _exit(1);
}

sigset_t signal_set(std::initializer_list<int> signals) {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal : signals) sigaddset(&set, signal);
  return set;
}

// The GPU of the rank that is `index` on its machine.
std::string own_gpu(const std::string& index) {
  const std::optional<std::string> visible = env("CUDA_VISIBLE_DEVICES");
  if (!visible) return index;
  std::vector<std::string> gpus;
  std::istringstream list(*visible);
  for (std::string gpu; std::getline(list, gpu, ',');) gpus.push_back(gpu);
  if (gpus.size() == 1 && !env("OMPI_COMM_WORLD_LOCAL_RANK")) return *visible;  // Slurm has dealt them out
  return std::stoul(index) < gpus.size() ? gpus[std::stoul(index)] : "-1";
}

}  // namespace

std::optional<int> launched_rank() {
  const std::optional<std::string> rank = env("PMIX_RANK");
  return rank ? std::optional(std::stoi(*rank)) : std::nullopt;
}

int launch(int count, const std::vector<std::string>& arguments) {
  choose_defaults();
  set_env(kLauncher, std::to_string(getpid()));
  // mpirun inherits the mask, so a terminal's Ctrl-C reaches it only through this process.
  const sigset_t awaited = signal_set({SIGINT, SIGTERM, SIGCHLD, kGreeting});
  sigprocmask(SIG_BLOCK, &awaited, nullptr);
  const pid_t mpirun = fork();
  if (mpirun < 0) fail("cannot start mpirun");
  if (mpirun == 0) {
    const sigset_t needed = signal_set({SIGCHLD});
    sigprocmask(SIG_UNBLOCK, &needed, nullptr);
    become_mpirun(count, arguments);
  }
  int status = 0;
  pid_t rank_0 = 0;
  while (waitpid(mpirun, &status, WNOHANG) == 0) {
    siginfo_t sent{};
    const int signal = sigwaitinfo(&awaited, &sent);
    if (signal == kGreeting && rank_0 == 0) rank_0 = sent.si_pid;
    if (signal != SIGINT && signal != SIGTERM) continue;
    if (rank_0 > 0) {
      kill(rank_0, SIGTERM);
    } else {
      kill(mpirun, SIGHUP);
    }
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : 1;
}

void become_rank() {
  if (!env_is_empty("CUDA_VISIBLE_DEVICES")) {
    set_env("CUDA_VISIBLE_DEVICES",
            own_gpu(env("OMPI_COMM_WORLD_LOCAL_RANK").value_or(env("SLURM_LOCALID").value_or("0"))));
  }
  if (launched_rank() == 0) {
    if (const auto launcher = env(kLauncher)) kill(std::stoi(*launcher), kGreeting);
  } else {
    // A service manager signals every process, and rank 0 needs the others while it finishes its requests.
    for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, SIG_IGN);
  }
}

}  // namespace sluice::ranks
