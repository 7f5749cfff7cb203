#include "lacuna/sparse/attention/cuda/ampere/mma_engine.cuh"
#include "lacuna/sparse/attention/cuda/tiles/passes.cuh"

namespace lacuna::detail::cuda {

template <class T, int kWidth, TilePass kPass>
using Engine32 = MmaEngine<T, 32, kWidth, kPass>;

void launch_tiles32(TilePass pass, const AttentionProblem& problem, const TileLaunch& work) {
  launch_pass<Engine32, Variant::plain, Variant::general>(pass, problem, work);
}

}  // namespace lacuna::detail::cuda
