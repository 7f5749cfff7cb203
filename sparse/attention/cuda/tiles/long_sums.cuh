#pragma once

#include "lacuna/sparse/attention/cuda/tiles/bands_and_fragments.cuh"

// Keeps float32 results from drifting over very many tiles. Now and then a sum is carried from its registers to an
// earlier part, which is volatile so that it takes none.

namespace lacuna::detail::cuda {

inline constexpr int kTilesBetweenCarries = 64;

enum class Carry { first, next, back };

/// What the addition rounds away stays behind, as in Kahan's sum. `kept` first rescales the earlier part.
__device__ inline void carry(Carry step, volatile float& earlier, float& recent, float kept) {
  const float before = step == Carry::first ? 0 : earlier * kept, sum = before + recent;
  earlier = sum;
  recent = step == Carry::back ? sum : isfinite(sum) ? recent - (sum - before) : 0;
}

template <int kColumns>
__device__ void carry(Carry step, volatile float* earlier, Fragment<kColumns>& recent,
                      const float (&kept)[2] = {1, 1}) {
  recent.for_each([&](float& x, int half, int, int i) { carry(step, earlier[i], x, kept[half]); });
}

}  // namespace lacuna::detail::cuda
