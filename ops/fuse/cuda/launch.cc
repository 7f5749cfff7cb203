#include <cstddef>
#include <map>
#include <mutex>

#include "lacuna/ops/fuse/cuda/compile.h"
#include "lacuna/ops/fuse/source.h"
#include "lacuna/tensor/cuda/runtime.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna::detail::fusion {
namespace {

// The prelude's check() writes these three.
static_assert(offsetof(cuda::BadIndex, index) == 0 && offsetof(cuda::BadIndex, size) == 8 &&
              offsetof(cuda::BadIndex, op) == 16);

/// Kernels stay loaded, since a CUDA graph may hold them.
cudaKernel_t loaded(std::string source) {
  struct Entry {
    std::mutex mutex;
    std::string code;
    cudaKernel_t kernel = nullptr;
  };
  static auto& entries = *new std::map<std::pair<int, std::string>, Entry>;
  static std::mutex mutex;
  const int architecture = gpu::architecture(cuda::current_device());
  std::unique_lock all(mutex);
  auto& [key, entry] = *entries.try_emplace({architecture, std::move(source)}).first;
  all.unlock();

  const std::scoped_lock lock(entry.mutex);
  if (entry.kernel != nullptr) return entry.kernel;
  entry.code = compile(key.second, architecture);
  cudaLibrary_t library = nullptr;
  cuda::check(cudaLibraryLoadData(&library, entry.code.data(), nullptr, nullptr, 0, nullptr, nullptr, 0));
  cuda::check(cudaLibraryGetKernel(&entry.kernel, library, "fused"));
  return entry.kernel;
}

void launch(const Kernel& kernel) {
  const Teams teams(kernel);
  const int64_t blocks = ceil_div(teams.count, teams.block / teams.size);
  require(blocks <= INT32_MAX, "a fused loop of shape ", kernel.sizes, " is too large for a GPU");
  Source source = write_source(kernel, cuda::bad_index_report());
  std::vector<void*> arguments;
  arguments.reserve(source.arguments.size());
  for (std::uint64_t& word : source.arguments) arguments.push_back(&word);
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization, {}, {}};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      dim3(blocks), dim3(teams.block), 0, cuda::stream(), &early, cuda::can_launch_early() ? 1U : 0U};
  cuda::check(cudaLaunchKernelExC(&config, loaded(std::move(source.text)), arguments.data()));
}

}  // namespace

const FusedKernels FusedKernels::cuda{[](const Kernel& kernel) { return Teams(kernel).split; }, launch};

}  // namespace lacuna::detail::fusion
