#include "lacuna/sparse/attention/cuda/hopper/wgmma_engine.cuh"
#include "lacuna/sparse/attention/cuda/tiles/passes.cuh"

namespace lacuna::detail::cuda {

void launch_tiles64(TilePass pass, const AttentionProblem& problem, const TileLaunch& work) {
  if (work.variant >= Variant::general) return launch_general_tiles64(pass, problem, work);
  const int64_t width = std::max(problem.q.width, problem.v.width);
  if (width > kWidestTile) return launch_wide_tiles64(pass, problem, work);
  with_pass(pass, [&]<TilePass kPass>() {
    with_half_type(problem.dtype, [&]<class T>() {
      using enum Variant;
      if (width > 64) {
        using Engine = WgmmaEngine<T, kWidestTile, kPass>;
        if constexpr (kPass != TilePass::forward) {
          return launch_tiles<Engine, plain, computed>(problem, work);
        } else {
          if (work.variant == plain)
            return (width <= 96 ? launch_tiles<WgmmaEngine<T, 96, kPass>, plain> : launch_tiles<Engine, plain>)(problem,
                                                                                                                work);
          return with_term(problem.rule, [&]<Terms kTerm>() {
            launch_tile_kernel<Engine>(tile_kernel<Engine, computed, kTerm>, problem, work);
          });
        }
      }
      if (width > 32 || work.variant == computed)
        return launch_tiles<WgmmaEngine<T, 64, kPass>, plain, computed>(problem, work);
      launch_tiles<WgmmaEngine<T, 32, kPass>, plain>(problem, work);
    });
  });
}

}  // namespace lacuna::detail::cuda
