#include "lacuna/sparse/attention/cuda/tile_passes.cuh"
#include "lacuna/sparse/attention/cuda/wgmma_engine.cuh"

namespace lacuna::detail::cuda {

void launch_tiles64_wide(TilePass pass, const AttentionProblem& problem, const TileLaunch& work) {
  with_pass(pass, [&]<TilePass kPass>() {
    with_half_type(problem.dtype,
                   [&]<class T>() { launch_tiles<WgmmaEngine<T, kWidestOnHopper, kPass>>(problem, work); });
  });
}

}  // namespace lacuna::detail::cuda
