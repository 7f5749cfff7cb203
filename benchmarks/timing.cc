#include "benchmarks/timing.h"

#include <benchmark/benchmark.h>

#include <chrono>

namespace lacuna::benchmarks {
namespace {

void measure(benchmark::State& state, Device device, const Work& work, bool with_backward) {
  const Tensor upstream = randn_like(work.forward());
  const auto run = [&] {
    const Tensor out = work.forward();
    if (with_backward) grad(out, work.inputs, {.seed = upstream});
  };
  const int64_t before = memory_stats(device).allocated;
  reset_peak_memory(device);
  run();
  state.counters["peak_MiB"] = static_cast<double>(memory_stats(device).peak - before) / (1 << 20);
  state.SetLabel(work.label);

  // Calls queue up on a GPU, as they do in training, so that waiting for it is a small part of the time.
  const int calls = device.is_cuda() ? 10 : 1;
  synchronize(device);
  for ([[maybe_unused]] const auto iteration : state) {
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) run();
    synchronize(device);
    state.SetIterationTime(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls);
  }
}

}  // namespace

void add_benchmarks(const std::string& device, const std::string& name, const std::function<Work(Device)>& prepare) {
  if (device == "cuda" && cuda_device_count() == 0) return;
  for (const bool with_backward : {false, true}) {
    const auto body = [=](benchmark::State& state) {
      manual_seed(0);
      measure(state, Device::parse(device), prepare(Device::parse(device)), with_backward);
    };
    benchmark::RegisterBenchmark(joined(device, "/", name, with_backward ? "/both" : "/forward"), body)
        ->UseManualTime()
        ->Iterations(10)
        ->Unit(benchmark::kMillisecond);
  }
}

}  // namespace lacuna::benchmarks

int main(int argc, char** argv) {
  lacuna::benchmarks::add_attention_benchmarks();
  lacuna::benchmarks::add_graph_benchmarks();
  lacuna::benchmarks::add_structured_benchmarks();
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
