// A job that saves a checkpoint after each step, until its last rank fails in the way that the first argument names.
// With "resume" it prints the checkpoint's step.

#include <lacuna/distributed/distributed.h>
#include <lacuna/lacuna.h>

#include <csignal>
#include <iostream>

using namespace lacuna;

int main(int argc, char** argv) try {
  if (argc != 3) throw Error("usage: faulty throw|kill|return|reshape|resume FILE");
  const std::string fault = argv[1];
  const distributed::World world;
  nn::Linear model(4, 4);
  distributed::DataParallel parallel(model, world);
  nn::AdamW optimizer(model.parameters());
  if (fault == "resume") {
    std::cout << "step " << load_checkpoint(argv[2], world, model, optimizer).step << '\n';
    return 0;
  }
  for (int step = 1;; ++step) {
    const bool fails = step == 4 && world.rank() == world.size() - 1;
    if (fails && fault == "return") return 0;
    const Tensor out = model(all_reduce(randn({fails && fault == "reshape" ? 3 : 2, 4}), world));
    register_hook(out, [&](const Tensor&) {
      if (fails && fault == "throw") throw Error("the last rank gives up");
      if (fails && fault == "kill") static_cast<void>(std::raise(SIGKILL));
    });
    optimizer.zero_grad();
    parallel.backward(sum(out));
    optimizer.step();
    save_checkpoint(argv[2], world, model, optimizer, {.step = step});
  }
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + '\n';
  return 1;
}
