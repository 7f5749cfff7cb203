#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "lacuna/distributed/detail/communicator.h"

namespace lacuna::detail {

/// One collective that the ranks have agreed on, and the recorded ops that it may be. Shares count along `dim`, and
/// each op's gradient is another of them.
class Turn {
 public:
  Turn(std::shared_ptr<Communicator> ranks, const char* name, const std::string& arguments);

  Tensor reduce(const Tensor& x, distributed::ReduceOp op) const;
  Tensor gather(const Tensor& x, int dim, const Shares& shares) const;
  Tensor sum_and_scatter(const Tensor& x, int dim, const Shares& shares) const;
  Tensor broadcast(const Tensor& x, int root) const;
  Tensor exchange(const Tensor& x, int dim, const Shares& sent, const Shares& received) const;

 private:
  Turn for_gradient() const;
  /// `prepare` makes the tensors for the transfer. A large one may not fit, so the ranks first hear whether all did.
  void carry(Device device, int64_t incoming_bytes, bool may_be_large, const std::function<void()>& prepare,
             const std::function<void(Transport&)>& transfer) const;

  std::shared_ptr<Communicator> ranks_;
  const char* name_;
  int64_t number_;
};

}  // namespace lacuna::detail
