// A job that saves a checkpoint after each step, until its last rank fails in the way that the first argument names.
// With "positions" the ranks end well at different places in their data. With "resume" it prints the checkpoint's step.

#define OMPI_SKIP_MPICXX
#include <lacuna/distributed/detail/watchdog.h>
#include <lacuna/distributed/distributed.h>
#include <lacuna/lacuna.h>
#include <mpi.h>
#include <unistd.h>

#include <csignal>
#include <future>
#include <iostream>

using namespace lacuna;

namespace {
std::string fault;
}

/// Stands in for an MPI that was built without threads.
int MPI_Init_thread(int* argc, char*** argv, int required, int* provided) {
  return PMPI_Init_thread(argc, argv, fault == "threadless" ? MPI_THREAD_SINGLE : required, provided);
}

int main(int argc, char** argv) try {
  if (argc != 3) throw Error("usage: faulty FAULT|positions|resume FILE");
  fault = argv[1];
  if (fault == "thread") MPI_Init(nullptr, nullptr);
  const distributed::World world;
  nn::Sequential model;
  model.emplace_back<nn::Linear>(4, 4);
  model.emplace_back<nn::BatchNorm>(4);
  distributed::DataParallel parallel(model, world);
  nn::AdamW optimizer(model.parameters());
  if (fault == "resume") {
    std::cout << "step " << load_checkpoint(argv[2], world, model, optimizer).step << '\n';
    return 0;
  }
  for (int step = 1;; ++step) {
    const bool fails = step == 4 && world.rank() == world.size() - 1;
    if (fails && fault == "return") return 0;
    if (step == 4 && fault == "positions") return 0;
    if (fails && fault == "thread") std::async(std::launch::async, [&] { world.barrier(); }).get();
    if (fails && fault == "stuck") {
      const detail::Watchdog watchdog([] { return "the link is lost"; }, [] {}, std::chrono::milliseconds(1));
      for (;;) pause();
    }
    const Tensor out = model(all_reduce(randn({fails && fault == "reshape" ? 3 : 2, 4}), world) + randn({4}));
    register_hook(out, [&](const Tensor&) {
      if (fails && fault == "throw") throw Error("the last rank gives up");
      if (fails && fault == "kill") static_cast<void>(std::raise(SIGKILL));
    });
    optimizer.zero_grad();
    parallel.backward(sum(out));
    optimizer.step();
    save_checkpoint(argv[2], world, model, optimizer,
                    {.step = step, .data_position = fault == "positions" ? world.rank() : 0});
  }
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + '\n';
  return 1;
}
