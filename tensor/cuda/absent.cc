// The GPU back end of a build without CUDA. No Device can name a GPU there, so only the first three are ever called.

#include "lacuna/tensor/detail/branches.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/gpu.h"

namespace lacuna::detail {
namespace gpu {

int device_count() { return 0; }
std::string why_absent() { return "Lacuna was built without CUDA; build with --config=cuda"; }
bool has_broken_driver() { return false; }

void start(int /*device*/) { fail(why_absent()); }
int architecture(int /*device*/) { fail(why_absent()); }
int multiprocessors(int /*device*/) { fail(why_absent()); }
std::size_t total_memory(int /*device*/) { fail(why_absent()); }
void select(int /*device*/) { fail(why_absent()); }
void* allocate(int /*device*/, std::size_t /*bytes*/) { fail(why_absent()); }
void release(int /*device*/, void* /*data*/) { fail(why_absent()); }
void fill_bytes(int /*device*/, void* /*data*/, int /*byte*/, std::size_t /*bytes*/) { fail(why_absent()); }
void upload(int /*device*/, void* /*to*/, const void* /*from*/, std::size_t /*bytes*/) { fail(why_absent()); }
void download(int /*device*/, void* /*to*/, const void* /*from*/, std::size_t /*bytes*/) { fail(why_absent()); }
void synchronize(int /*device*/) { fail(why_absent()); }
void wait(int /*device*/) noexcept {}
// NOLINTNEXTLINE(performance-unnecessary-value-param): the other back end keeps it.
void release_when_idle(int /*device*/, std::shared_ptr<void> /*owner*/) noexcept {}
CUstream_st* stream(int /*device*/) { fail(why_absent()); }
std::shared_ptr<void> capture(int /*device*/, const std::function<void()>& /*work*/) { fail(why_absent()); }
std::shared_ptr<void> branch(const Work& /*work*/) { fail(why_absent()); }
void join(void* /*end*/) { fail(why_absent()); }
void replay(int /*device*/, void* /*graph*/) { fail(why_absent()); }
void begin_range(const char* /*name*/) { fail(why_absent()); }
void end_range() { fail(why_absent()); }

}  // namespace gpu
}  // namespace lacuna::detail
