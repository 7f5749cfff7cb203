// What lies between a language model's products, op by op and under fuse().

#include "benchmarks/timing.h"

namespace lacuna::benchmarks {
namespace {

using std::int64_t;

int64_t tokens_on(Device device) { return device.is_cuda() ? 16384 : 1024; }
double bytes_of(const Tensor& x) { return static_cast<double>(x.numel() * element_size(x.dtype())); }

Work swiglu(Device device) {
  const Tensor gate = leaf({tokens_on(device), 2048}, usual_dtype(device), device),
               up = leaf(gate.shape(), gate.dtype(), device);
  return {.forward = [=] { return silu(gate) * up; }, .inputs = {gate, up}, .bytes = 8 * bytes_of(gate)};
}

template <Tensor (*kNorm)(const TensorArg&, const NormOptions&)>
Work residual_norm(Device device) {
  const Tensor x = leaf({tokens_on(device), 768}, usual_dtype(device), device),
               branch = leaf(x.shape(), x.dtype(), device), weight = leaf({768}, DType::f32, device);
  return {
      .forward = [=] { return kNorm(x + branch, {weight}); }, .inputs = {x, branch, weight}, .bytes = 7 * bytes_of(x)};
}

Work rotary(Device device) {
  const int64_t length = tokens_on(device) / 4;
  const Tensor x = leaf({4, length, 12, 64}, usual_dtype(device), device), angles = randn({length, 1, 64}, device);
  const auto forward = [x, cosines = cos(angles), sines = sin(angles)] {
    const Tensor wide = to(x, DType::f32);
    return to(wide * cosines + roll(wide, 32, -1) * sines, x.dtype());
  };
  return {.forward = forward, .inputs = {x}, .bytes = 4 * bytes_of(x)};
}

void add_plain_and_fused(const std::string& device, const std::string& name, Work (*plain)(Device)) {
  add_benchmarks(device, joined("fuse/", name, "/plain"), plain);
  add_benchmarks(device, joined("fuse/", name, "/fused"), [plain](Device place) {
    Work work = plain(place);
    work.forward = [f = work.forward] { return fuse(f); };
    return work;
  });
}

}  // namespace

void add_fused_benchmarks() {
  for (const char* device : {"cpu", "cuda"}) {
    add_plain_and_fused(device, "swiglu", swiglu);
    add_plain_and_fused(device, "residual_rms_norm", residual_norm<rms_norm>);
    add_plain_and_fused(device, "residual_layer_norm", residual_norm<layer_norm>);
    add_plain_and_fused(device, "rotary", rotary);
  }
}

}  // namespace lacuna::benchmarks
