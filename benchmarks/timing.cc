#include "benchmarks/timing.h"

#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <iostream>

#include "benchmarks/gpu.h"

namespace lacuna::benchmarks {
namespace {

double wall_seconds(const std::function<void()>& call) {
  const auto start = std::chrono::steady_clock::now();
  call();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// Of at least 5 calls, and as many more as fit the time.
double median_of(double seconds, const std::function<double()>& timed_call) {
  constexpr std::size_t kMostCalls = 300;
  std::vector<double> times;
  double total = 0;
  while (times.size() < 5 || (total < seconds && times.size() < kMostCalls)) total += times.emplace_back(timed_call());
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void dump(const char* path, const Work& work, const Tensor& out, const Tensor& upstream) {
  TensorMap all = work.constants ? work.constants() : TensorMap();
  all.try_emplace("out", out);
  all.try_emplace("upstream", upstream);
  const std::vector<Tensor> gradients = work.inputs.empty() ? work.inputs : grad(out, work.inputs, {.seed = upstream});
  for (std::size_t i = 0; i < gradients.size(); ++i)
    all.insert({{joined("input", i), work.inputs[i]}, {joined("gradient", i), gradients[i]}});
  save_safetensors(path, all);
}

void measure(benchmark::State& state, Device device, const Work& work, Passes passes) {
  const bool with_backward = passes == Passes::both || passes == Passes::deterministic;
  Tensor out = work.forward();
  const Tensor upstream = is_floating_point(out.dtype()) ? randn_like(out) : out;
  if (const char* path = std::getenv("LACUNA_DUMP");
      path != nullptr && (passes == Passes::both || (passes == Passes::forward && work.inputs.empty())))
    dump(path, work, out, upstream);
  out = {};

  set_deterministic(passes == Passes::deterministic);
  const auto run = [&] {
    const Tensor result = work.forward();
    if (with_backward) grad(result, work.inputs, {.seed = upstream});
    return Tensor();
  };
  run();
  const int64_t before = memory_stats(device).allocated;
  reset_peak_memory(device);
  run();
  state.counters["peak_MiB"] = static_cast<double>(memory_stats(device).peak - before) / (1 << 20);
  CapturedStep captured(device, run);
  for ([[maybe_unused]] const auto iteration : state)
    state.SetIterationTime(median_seconds(device, [&] { passes == Passes::launched ? run() : captured(); }));
  set_deterministic(false);

  state.SetLabel(work.label);
  if (passes != Passes::both && !work.inputs.empty()) return;
  if (work.flops > 0) state.counters["flops"] = work.flops;
  if (work.bytes > 0) state.counters["bytes"] = work.bytes;
  if (work.plan) state.counters["plan_ms"] = 1000 * median_of(0.01, [&] { return wall_seconds(work.plan); });
}

}  // namespace

double median_seconds(Device device, const std::function<void()>& call) {
  for (int warm_up = 0; warm_up < 2; ++warm_up) call();
  if (device.is_cpu()) return median_of(0.4, [&] { return wall_seconds(call); });
  const Tensor larger_than_the_cache = empty({64 << 20}, device);
  return median_of(0.1, [&] {
    fill_(larger_than_the_cache, 0);
    return gpu_seconds(call);
  });
}

void add_benchmarks(const std::string& device, const std::string& name, const std::function<Work(Device)>& prepare,
                    const std::vector<Passes>& passes) {
  constexpr std::array kNames{"forward", "both", "deterministic", "launched"};
  if (device == "cuda" && cuda_device_count() == 0) return;
  for (const Passes each : passes) {
    if (device == "cpu" && each > Passes::both) continue;
    const auto body = [=](benchmark::State& state) {
      manual_seed(0);
      measure(state, Device::parse(device), prepare(Device::parse(device)), each);
    };
    benchmark::RegisterBenchmark(joined(device, "/", name, "/", kNames.at(static_cast<int>(each))), body)
        ->UseManualTime()
        ->Iterations(1)
        ->Unit(benchmark::kMillisecond);
  }
}

}  // namespace lacuna::benchmarks

int main(int argc, char** argv) try {
  lacuna::benchmarks::add_attention_benchmarks();
  lacuna::benchmarks::add_everyday_benchmarks();
  lacuna::benchmarks::add_fused_benchmarks();
  lacuna::benchmarks::add_graph_benchmarks();
  lacuna::benchmarks::add_growth_benchmarks();
  lacuna::benchmarks::add_route_benchmarks();
  lacuna::benchmarks::add_score_and_grid_benchmarks();
  lacuna::benchmarks::add_selection_benchmarks();
  lacuna::benchmarks::add_structured_benchmarks();
  lacuna::benchmarks::add_training_benchmarks();
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
