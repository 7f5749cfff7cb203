// Stands in for NCCL in a build without CUDA.

#include "lacuna/distributed/detail/transport.h"

namespace lacuna::detail {

std::shared_ptr<Transport> connect_nccl(MpiTransport& /*mpi*/, Device /*device*/) { return nullptr; }

}  // namespace lacuna::detail
