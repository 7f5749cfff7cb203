// Trains char_lm's model on several processes. Read ranks.h for how they share the work.

#include "examples/char_lm/run.h"
#include "examples/distributed_lm/launch.h"
#include "examples/distributed_lm/ranks.h"

namespace distributed_lm {
namespace {

struct Flags : char_lm::Flags {
  std::string split = "batch";
  std::optional<int> processes;
};

std::vector<std::string> arguments;

void run(const Flags& flags) {
  if (flags.processes && !is_a_rank()) relaunch(*flags.processes, arguments);
  const distributed::World world;
  examples::require(flags.processes.value_or(world.size()) == world.size(),
                    "the launcher has started " + std::to_string(world.size()) + " ranks, so leave --processes out");
  if (world.rank() > 0) std::cout.setstate(std::ios::badbit);  // Rank 0 speaks for all.
  Ranks ranks(world, flags.split == "sequence");
  char_lm::run(flags, ranks);
}

void declare(CLI::App& app, Flags& flags) {
  char_lm::declare(app, flags);
  app.description(app.get_description() + " The work is shared among the ranks of mpirun, srun or --processes.");
  app.add_option("--split", flags.split, "Each rank takes some sequences of the batch, or a stretch of every sequence")
      ->check(CLI::IsMember({"batch", "sequence"}))
      ->capture_default_str();
  app.add_option("--batch", flags.batch, "Sequences in a step, over all ranks (default: 12 for small, 64 for base)")
      ->check(CLI::Range(1, INT32_MAX));
  app.add_option("--processes", flags.processes, "Starts this many ranks on this machine, which share its cores")
      ->check(CLI::Range(1, 1024));
}

}  // namespace
}  // namespace distributed_lm

int main(int argc, char** argv) {
  distributed_lm::arguments.assign(argv + 1, argv + argc);
  return examples::run_main(argc, argv, "distributed_lm", distributed_lm::declare, distributed_lm::run);
}
