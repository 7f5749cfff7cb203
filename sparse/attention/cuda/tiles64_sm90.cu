#include "lacuna/sparse/attention/cuda/tile_passes.cuh"
#include "lacuna/sparse/attention/cuda/wgmma_engine.cuh"

namespace lacuna::detail::cuda {

void launch_tiles64(TilePass pass, const AttentionProblem& problem, const TileLaunch& work) {
  launch_pass<WgmmaEngine>(pass, problem, work);
}

}  // namespace lacuna::detail::cuda
