#include <cstddef>

#include "lacuna/ops/fuse/kernel.h"
#include "lacuna/tensor/cuda/compile.h"
#include "lacuna/tensor/cuda/runtime.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna::detail::fusion {
namespace {

// The prelude's check() writes these three.
static_assert(offsetof(cuda::BadIndex, index) == 0 && offsetof(cuda::BadIndex, size) == 8 &&
              offsetof(cuda::BadIndex, op) == 16);

void launch(const Kernel& kernel) {
  const Teams teams(kernel);
  const int64_t blocks = ceil_div(teams.count, teams.block / teams.size);
  require(blocks <= INT32_MAX, "a fused loop of shape ", kernel.sizes, " is too large for a GPU");
  Source source = write_source(kernel, cuda::bad_index_report());
  std::vector<void*> arguments;
  arguments.reserve(source.arguments.size());
  for (uint64_t& word : source.arguments) arguments.push_back(&word);
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization, {}, {}};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      dim3(blocks), dim3(teams.block), 0, cuda::stream(), &early, cuda::can_launch_early() ? 1U : 0U};
  cuda::check(cudaLaunchKernelExC(&config, cuda::compiled_kernel(std::move(source.text), prelude(), "fused"),
                                  arguments.data()));
}

}  // namespace

const FusedKernels FusedKernels::cuda{[](const Kernel& kernel) { return Teams(kernel).split; }, launch};

}  // namespace lacuna::detail::fusion
