#include "lacuna/observers/detail/fingerprint.h"

#include <algorithm>
#include <atomic>
#include <numeric>
#include <string_view>

#include "lacuna/observers/detail/sketch_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"
#include "lacuna/tensor/detail/random_stream.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna::detail {
namespace {

/// x's elements in the order of its memory, which mostly needs no copy. An expanded dimension is read once.
Tensor stored_elements(const Tensor& x) {
  const Shape given = x.strides();
  std::vector<int> order(x.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int dim) { return given[dim]; });
  Shape shape, strides;
  for (const int dim : order) {
    shape.push_back(given[dim] == 0 ? std::min<int64_t>(x.size(dim), 1) : x.size(dim));
    strides.push_back(given[dim]);
  }
  return view(x, shape, strides);
}

uint64_t hash_of(const Tensor& x) {
  constexpr int64_t kChunk = 1 << 16;
  const Tensor flat = packed(stored_elements(x));
  const std::string_view bytes(elements<char>(flat), flat.numel() * element_size(flat.dtype()));
  std::atomic<uint64_t> total = 0;
  cpu::parallel_for(ceil_div(std::ssize(bytes), kChunk), kChunk, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      total += split_mix(std::hash<std::string_view>()(bytes.substr(i * kChunk, kChunk)), i);
  });
  return total;
}

/// Each stretch is judged by its own size, so that a change in one sample is not lost among the others.
int64_t stretches_of(const Tensor& x) {
  constexpr int64_t kShortest = 4096, kMost = 256;
  return std::min(ceil_div(stored_elements(x).numel(), kShortest), kMost);
}

Tensor sketches_of(const std::vector<Tensor>& tensors, Device device) {
  int64_t total = 0, done = 0;
  for (const Tensor& x : tensors) total += stretches_of(x);
  Tensor sketches = empty({total, kSketchSums + 1}, {DType::f64, device});
  for (const Tensor& x : tensors) {
    if (x.numel() == 0) continue;
    const Tensor own = narrowed(sketches, 0, done, stretches_of(x)),
                 flat = packed(stored_elements(x), {x.dtype(), device});
    gpu::select(device.index());
    SketchKernels::cuda.sketch(own, flat);
    done += own.size(0);
  }
  return sketches;
}

bool are_near(const double* a, const double* b, double tolerance) {
  double distance = 0;
  for (int i = 0; i < kSketchSums; ++i) distance += (a[i] - b[i]) * (a[i] - b[i]);
  return distance <= tolerance * tolerance * a[kSketchSums];
}

}  // namespace

Fingerprint::Fingerprint(const std::vector<Tensor>& tensors) {
  const auto on_gpu = std::ranges::find_if(tensors, [](const Tensor& x) { return x.device().is_cuda(); });
  if (on_gpu == tensors.end()) {
    for (const Tensor& x : tensors) hash_ = split_mix(hash_, hash_of(x));
  } else if (!is_capturing()) {
    sketches_ = sketches_of(tensors, on_gpu->device());
    // Once a sum has been rounded the other way in 16 bits, all that follows from it is too.
    tolerance_ =
        std::ranges::any_of(tensors, [](const Tensor& x) { return element_size(x.dtype()) == 2; }) ? 0.05 : 0.005;
  }
}

bool Fingerprint::matches(const Fingerprint& other) const {
  if (!sketches_.defined() || !other.sketches_.defined()) return hash_ == other.hash_;
  const std::vector<double> ours = sketches_.to_vector<double>(), theirs = other.sketches_.to_vector<double>();
  bool are_alike = ours.size() == theirs.size();
  for (std::size_t at = 0; are_alike && at < ours.size(); at += kSketchSums + 1)
    are_alike = are_near(&ours[at], &theirs[at], tolerance_);
  return are_alike;
}

}  // namespace lacuna::detail
