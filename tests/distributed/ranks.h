#pragma once

#include <lacuna/distributed/distributed.h>

#include "tests/support/checks.h"

// Every rank runs every test. They start from one seed, so each can work out by itself what one process would get.

namespace lacuna::test {

const distributed::World& world();

/// A float64 tensor of this shape for each rank, on the CPU.
Tensors one_for_each_rank(const Shape& shape);

inline Tensor part(const Tensor& x, int dim, distributed::Range range) { return slice(x, dim, range.begin, range.end); }

inline Tensor leaf(const Tensor& x, TensorOptions options) { return clone(to(detach(x), options)).requires_grad(true); }

}  // namespace lacuna::test
