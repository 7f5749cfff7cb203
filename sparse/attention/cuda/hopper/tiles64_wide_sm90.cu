#include "lacuna/sparse/attention/cuda/hopper/wgmma_engine.cuh"
#include "lacuna/sparse/attention/cuda/tiles/passes.cuh"

namespace lacuna::detail::cuda {

void launch_wide_tiles64(TilePass pass, const AttentionProblem& problem, const TileLaunch& work) {
  with_pass(pass, [&]<TilePass kPass>() {
    with_half_type(problem.dtype, [&]<class T>() {
      using enum Variant;
      if (std::max(problem.q.width, problem.v.width) <= 192)
        return launch_tiles<WgmmaEngine<T, 192, kPass>, plain, computed>(problem, work);
      launch_tiles<WgmmaEngine<T, kWidestOnHopper, kPass>, plain, computed>(problem, work);
    });
  });
}

}  // namespace lacuna::detail::cuda
