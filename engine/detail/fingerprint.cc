#include "lacuna/engine/detail/fingerprint.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <string_view>

#include "lacuna/tensor/cpu/parallel.h"
#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/random_stream.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

using std::int64_t;

constexpr int64_t kSamples = 16;

std::uint64_t hash_of(const Tensor& x) {
  constexpr int64_t kChunk = 1 << 16;
  Shape distinct = x.shape();  // An expanded dimension is read once.
  for (int dim = 0; dim < x.dim(); ++dim) {
    if (x.strides()[dim] == 0) distinct[dim] = std::min<int64_t>(distinct[dim], 1);
  }
  const Tensor flat = packed(view(x, distinct, x.strides()));
  const std::string_view bytes(elements<char>(flat), flat.numel() * element_size(flat.dtype()));
  std::atomic<std::uint64_t> total = 0;
  cpu::parallel_for(ceil_div(std::ssize(bytes), kChunk), kChunk, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      total += split_mix(std::hash<std::string_view>()(bytes.substr(i * kChunk, kChunk)), i);
  });
  return total;
}

/// Up to kSamples elements, from the first corner of x towards the opposite one.
Tensor diagonal_of(const Tensor& x) {
  int64_t count = 1, stride = 0;
  for (const int64_t size : x.shape()) count = std::max(count, std::min(size, kSamples));
  for (int dim = 0; dim < x.dim() && count > 1; ++dim) stride += (x.size(dim) - 1) / (count - 1) * x.strides()[dim];
  return view(x, {count}, {stride});
}

bool are_near(const float* a, const float* b) {
  constexpr double kShare = 0.02, kNoise = 1e-4;
  double difference = 0, size = 0;
  for (int64_t i = 0; i < kSamples; ++i) {
    if (!std::isfinite(a[i]) || !std::isfinite(b[i])) continue;
    difference += std::abs(double{a[i]} - b[i]);
    size += std::abs(a[i]);
  }
  return difference <= kShare * size + kNoise;
}

}  // namespace

Fingerprint::Fingerprint(const std::vector<Tensor>& tensors) {
  if (std::ranges::all_of(tensors, [](const Tensor& x) { return x.device().is_cpu(); })) {
    threads_ = num_threads();
    for (const Tensor& x : tensors) hash_ = split_mix(hash_, hash_of(x));
  }
  if (tensors.empty() || current_capture() != nullptr) return;
  samples_ = zeros({tensors.size(), kSamples}, tensors[0].device());
  for (int64_t row = 0; row < std::ssize(tensors); ++row) {
    if (tensors[row].numel() == 0) continue;
    const Tensor diagonal = diagonal_of(tensors[row]);
    copy(view(samples_, diagonal.shape(), {1}, row * kSamples), diagonal);
  }
}

bool Fingerprint::matches(const Fingerprint& other) const {
  if (threads_ > 0 && threads_ == other.threads_) return hash_ == other.hash_;
  if (!samples_.defined() || !other.samples_.defined()) return true;
  const std::vector<float> ours = samples_.to_vector<float>(), theirs = other.samples_.to_vector<float>();
  bool are_alike = ours.size() == theirs.size();
  for (std::size_t at = 0; are_alike && at < ours.size(); at += kSamples) are_alike = are_near(&ours[at], &theirs[at]);
  return are_alike;
}

}  // namespace lacuna::detail
