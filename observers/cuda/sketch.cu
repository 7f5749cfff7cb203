#include "lacuna/observers/detail/sketch_kernels.h"
#include "lacuna/tensor/cuda/launch.cuh"
#include "lacuna/tensor/detail/random_stream.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

/// A block takes a stretch.
template <class T>
__global__ void sketch_kernel(double* sketches, const T* x, int64_t count) {
  constexpr int kTogether = 16;  // Loads in flight. Their weights take 4 bits each of one random number.
  const int64_t begin = count * blockIdx.x / gridDim.x, end = count * (blockIdx.x + 1) / gridDim.x;
  double sum = 0, squares = 0;
  for (int64_t first = begin + threadIdx.x; first < end; first += kTogether * kThreads) {
    T loaded[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) loaded[i] = x[first + i * kThreads < end ? first + i * kThreads : first];
    const uint64_t bits = split_mix(0, first);
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      if (first + i * kThreads >= end) continue;
      if constexpr (std::is_integral_v<T>) {
        sum += static_cast<double>(split_mix(bits + loaded[i], i) >> 40);
      } else {
        constexpr double kLargest = 1e140;  // Beyond it the squares could overflow.
        const double value = convert_element<double>(loaded[i]), weight = static_cast<int>(bits >> 4 * i & 15) - 7.5;
        const double term = fabs(value) < kLargest ? weight * value : 0;
        sum += term, squares += term * term;
      }
    }
  }
  __shared__ double sums[kThreads];
  sums[threadIdx.x] = sum;
  squares = across_team(squares, Plus(), kThreads);
  __syncthreads();
  double* sketch = sketches + blockIdx.x * (kSketchSums + 1);
  if (threadIdx.x == kSketchSums) sketch[kSketchSums] = squares;
  if (threadIdx.x >= kSketchSums) return;
  for (int other = threadIdx.x + kSketchSums; other < kThreads; other += kSketchSums) sum += sums[other];
  sketch[threadIdx.x] = sum;
}

void sketch_stretches(const RawArray& out, const RawArray& x) {
  const auto run = [&]<class T>() {
    launch(sketch_kernel<T>, Grid(out.size(0)), elements<double>(out), elements<T>(x), x.numel());
  };
  if (is_floating_point(x.dtype())) return with_float_type(x.dtype(), run);
  if (x.dtype() == DType::i64) return run.operator()<int64_t>();
  x.dtype() == DType::i32 ? run.operator()<int32_t>() : run.operator()<std::uint8_t>();
}

}  // namespace

const SketchKernels SketchKernels::cuda{sketch_stretches};

}  // namespace lacuna::detail
