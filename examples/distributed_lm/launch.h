#pragma once

#include <lacuna/lacuna.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <vector>

// The build names the mpirun of the MPI that it links.
#ifndef LACUNA_MPIRUN
#define LACUNA_MPIRUN "mpirun"
#endif

namespace distributed_lm {

/// Whether mpirun or srun has started this process.
inline bool is_a_rank() {
  const char* tasks = std::getenv("SLURM_STEP_NUM_TASKS");  // One task may be a shell, from which to launch ranks.
  if (tasks != nullptr && std::string(tasks) != "1") return true;
  return std::ranges::any_of(std::array{"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"},
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

/// Becomes an mpirun that starts this program that many times on this machine.
[[noreturn]] inline void relaunch(int processes, const std::vector<std::string>& arguments) {
  // mpirun shows every rank a terminal, which would fill a log with progress bars.
  if (isatty(STDOUT_FILENO) == 0) setenv("TERM", "dumb", 1);
  // What the user has set stays.
  setenv("OMP_NUM_THREADS", std::to_string(std::max(1, lacuna::num_threads() / processes)).c_str(), 0);
  setenv("OMPI_MCA_pml", "ob1", 0);
  setenv("OMPI_MCA_btl", "self,vader", 0);  // Shared memory, by the name that Open MPI 4 and 5 both know.

  std::vector<std::string> words{LACUNA_MPIRUN,
                                 "--allow-run-as-root",
                                 "--oversubscribe",
                                 "--bind-to",
                                 "none",
                                 "-n",
                                 std::to_string(processes),
                                 std::filesystem::read_symlink("/proc/self/exe")};
  if (access(LACUNA_MPIRUN, X_OK) != 0) words[0] = "mpirun";  // The program has been copied to another machine.
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  execvp(pointers[0], pointers.data());
  throw std::runtime_error("--processes needs Open MPI, but " + words[0] + " cannot be run");
}

}  // namespace distributed_lm
