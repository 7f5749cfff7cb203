#pragma once

#include <lacuna/lacuna.h>

#include <functional>
#include <sstream>
#include <string>
#include <vector>

namespace lacuna::benchmarks {

template <class... Parts>
std::string joined(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

/// A computation with its inputs in place.
struct Work {
  std::function<Tensor()> forward;
  std::vector<Tensor> inputs = {};  ///< Those that get a gradient.
  std::string label = {};
  /// What a peer needs beside the inputs.
  std::function<TensorMap()> constants = {};
  /// The least that the passes must do, or move through memory.
  double flops = 0, bytes = 0;
  /// Builds the pattern anew and makes its plans.
  std::function<void()> plan = {};
};

enum class Passes {
  forward,
  both,           ///< Forward and backward.
  deterministic,  ///< Both, under set_deterministic.
  launched,       ///< Forward, and on a GPU not as a CUDA graph.
};

/// Adds the benchmark "<device>/<name>/<passes>" for each of the passes, if the device is present. It reports the
/// median time of a call, and the peak memory beyond the inputs. If the environment variable LACUNA_DUMP names a file,
/// it also saves its inputs and results there.
void add_benchmarks(const std::string& device, const std::string& name, const std::function<Work(Device)>& prepare,
                    const std::vector<Passes>& passes = {Passes::forward, Passes::both});

/// The median time of a call. On a GPU, the L2 cache is flushed before each.
double median_seconds(Device device, const std::function<void()>& call);

inline Tensor leaf(const Shape& shape, DType dtype, Device device) {
  return randn(shape, {dtype, device}).requires_grad(true);
}
inline DType usual_dtype(Device device) { return device.is_cuda() ? DType::bf16 : DType::f32; }

void add_attention_benchmarks();
void add_everyday_benchmarks();
void add_fused_benchmarks();
void add_graph_benchmarks();
void add_growth_benchmarks();
void add_route_benchmarks();
void add_score_and_grid_benchmarks();
void add_selection_benchmarks();
void add_structured_benchmarks();
void add_training_benchmarks();

}  // namespace lacuna::benchmarks
