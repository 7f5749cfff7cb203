// Times the rows of table.h as a program would call them, for compare_ops.py. It saves the inputs, and then answers
// each row's number on its input with a line of figures.

#include <algorithm>
#include <array>
#include <chrono>
#include <iostream>

#include "benchmarks/ops/table.h"

namespace lacuna::benchmarks {
namespace {

/// The median of some batches of calls, each of which lasts 2 ms or more.
double seconds_of(Device device, const std::function<void()>& call) {
  const auto batch = [&](int calls) {
    synchronize(device);
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) call();
    synchronize(device);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls;
  };
  batch(1);
  const auto calls = static_cast<int>(std::ceil(0.002 / batch(1)));
  std::array<double, 5> times{};
  for (double& time : times) time = batch(calls);
  std::ranges::sort(times);
  return times[times.size() / 2];
}

/// A number that depends on every element, and on where it is.
double digest(const Tensor& x) {
  const TensorOptions exact(DType::f64, x.device());
  return mean(abs(to(flatten(detach(x)), exact)) * (2 + sin(arange(x.numel(), exact)))).item<double>();
}

/// Prints the digests of the result and the gradients, and the seconds for one pass and for both.
void measure(const Table& table, const Row& row) {
  const Tensor out = row.run();
  std::cout << digest(out) << ' ';
  Tensor seed;
  if (out.requires_grad()) backward(out, {.seed = seed = sigmoid(detach(out))});
  std::vector<Tensor> leaves;
  double gradients = 0;
  for (const auto& [name, input] : table.named) {
    if (input.requires_grad() && input.grad().defined()) gradients += digest(leaves.emplace_back(input).grad());
  }
  const auto clear = [&] { std::ranges::for_each(leaves, &Tensor::zero_grad); };
  clear();
  const double forward = seconds_of(table.real.device, row.run);
  const auto both = [&] { backward(row.run(), {.seed = seed}), clear(); };
  std::cout << gradients << ' ' << forward << ' ' << (seed.defined() ? seconds_of(table.real.device, both) : forward)
            << '\n'
            << std::flush;
}

}  // namespace
}  // namespace lacuna::benchmarks

int main(int argc, char** argv) try {
  using namespace lacuna;
  if (argc != 6) throw Error("usage: ops DEVICE f32|bf16 ROWS COLUMNS INPUTS.safetensors");
  const DType dtype = argv[2] == std::string("bf16") ? DType::bf16 : DType::f32;
  benchmarks::Table table{std::stoll(argv[3]), std::stoll(argv[4]), {dtype, Device::parse(argv[1])}};
  const std::vector<benchmarks::Row> rows = table.rows();
  save_safetensors(argv[5], table.named);
  for (const benchmarks::Row& row : rows) std::cout << row.call << '\t' << row.peer << '\n';
  std::cout << '\n' << std::flush;
  for (std::size_t number = 0; std::cin >> number;) benchmarks::measure(table, rows.at(number));
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
