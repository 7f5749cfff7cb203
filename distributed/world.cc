#include "lacuna/distributed/world.h"

#include <exception>

#include "lacuna/distributed/detail/communicator.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/gpu.h"

namespace lacuna::distributed {

using namespace detail;

World::World() : exceptions_at_start_(std::uncaught_exceptions()) {
  const OpScope scope("World");
  impl_ = std::make_shared<Communicator>();
}

World::~World() { impl_->end(std::uncaught_exceptions() > exceptions_at_start_); }

int World::rank() const { return impl_->rank; }
int World::size() const { return impl_->size; }
int World::local_rank() const { return impl_->local_rank; }
int64_t World::bytes_received() const { return impl_->bytes_received(); }

Device World::device() const {
  if (cuda_device_count() == 0) return Device::best();
  const Device dealt = Device::cuda(local_rank() % cuda_device_count());
  try {
    gpu::start(dealt.index());
    return dealt;
  } catch (const Error&) {
    return Device::best();  // It says why a GPU cannot serve.
  }
}

Range World::share(int64_t count) const {
  const OpScope scope("World::share");
  require(count >= 0, "count must not be negative, but it is ", count);
  return range_of(even_shares(count, size()), rank());
}

void World::barrier(SourceLocation location) const {
  const OpScope scope("barrier", location);
  impl_->agree("barrier");
}

bool World::uses_nccl(Device device, SourceLocation location) const {
  const OpScope scope("uses_nccl", location);
  impl_->agree(text("uses_nccl for ", kind_of(device)));
  return impl_->uses_nccl(device);
}

}  // namespace lacuna::distributed
