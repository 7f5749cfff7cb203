#include "lacuna/sparse/attention/cuda/hopper/wgmma_engine.cuh"
#include "lacuna/sparse/attention/cuda/tiles/passes.cuh"

namespace lacuna::detail::cuda {

void launch_general_tiles64(TilePass pass, const AttentionProblem& problem, const TileLaunch& work) {
  with_pass(pass, [&]<TilePass kPass>() {
    with_half_type(problem.dtype, [&]<class T>() {
      using enum Variant;
      const int64_t width = std::max(problem.q.width, problem.v.width);
      if (width > 192) return launch_tiles<WgmmaEngine<T, kWidestOnHopper, kPass>, general>(problem, work);
      if (width > kWidestTile) return launch_tiles<WgmmaEngine<T, 192, kPass>, general>(problem, work);
      if (width > 64) return launch_tiles<WgmmaEngine<T, kWidestTile, kPass>, general, staged>(problem, work);
      if (width > 32) return launch_tiles<WgmmaEngine<T, 64, kPass>, general, staged>(problem, work);
      launch_tiles<WgmmaEngine<T, 32, kPass>, general, staged>(problem, work);
    });
  });
}

}  // namespace lacuna::detail::cuda
