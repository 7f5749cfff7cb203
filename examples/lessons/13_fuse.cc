// What fuse() does to a chain of cheap ops.

#include <lacuna/lacuna.h>

#include <iostream>
#include <sstream>

using namespace lacuna;

namespace {

// The memory that a result and its tape hold, beyond the inputs.
std::int64_t kibibytes(const std::function<Tensor()>& forward) {
  const std::int64_t before = memory_stats().allocated;
  const Tensor out = forward();
  return (memory_stats().allocated - before) / 1024;
}

void describe(const char* name, const std::function<Tensor()>& forward) {
  std::cout << name << " holds " << kibibytes(forward) << " KiB, and its tape is";
  for (const TapeEntry& entry : Tape(forward())) std::cout << ' ' << entry.name;
  std::cout << '\n';
}

}  // namespace

int main() {
  const Tensor gate = randn({256, 256}).requires_grad(true), value = randn({256, 256}).requires_grad(true);
  const auto plain = [&] { return gate * sigmoid(gate) * value; };
  const auto fused = [&] { return fuse(plain); };
  describe("plain", plain);
  describe("fused", fused);
  std::cout << "the same gradient: " << allclose(grad(sum(fused()), {gate})[0], grad(sum(plain()), {gate})[0])
            << "\n\n";

  std::stringstream source;
  {
    const PrintKernels printing(source);
    fused();
  }
  for (std::string line; std::getline(source, line);) {
    if (line.find("_of<") != std::string::npos) std::cout << line.substr(line.find("EACH")) << '\n';
  }

  plots::Series apart{"plain"}, joined{"fused"};
  for (int length = 1; length <= 8; ++length) {
    const auto chain = [&] {
      Tensor x = gate;
      for (int i = 0; i < length; ++i) x = sin(x);
      return x;
    };
    apart.x.push_back(length);
    apart.y.push_back(kibibytes(chain));
    joined.y.push_back(kibibytes([&] { return fuse(chain); }));
  }
  joined.x = apart.x;
  save_svg("13_fuse.svg",
           plots::Chart{.curves = {apart, joined}, .x_label = "ops in the chain", .y_label = "KiB held"});
}
