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
  std::vector<Tensor> inputs;
  std::string label = {};
};

/// Adds the benchmarks "<device>/<name>/forward" and "/both" (forward and backward), which report the wall time of
/// one call and the peak memory beyond the inputs. Nothing is added for a device that is absent.
void add_benchmarks(const std::string& device, const std::string& name, const std::function<Work(Device)>& prepare);

void add_attention_benchmarks();
void add_graph_benchmarks();
void add_structured_benchmarks();

}  // namespace lacuna::benchmarks
