#include "lacuna/tensor/detail/check.h"

namespace lacuna::detail {

void require_defined(const Tensor& x, const char* name) { require(x.defined(), name, " is undefined"); }

void require_float(const Tensor& x, const char* name) {
  require_defined(x, name);
  require(is_floating_point(x.dtype()), name, " must have a floating-point dtype, not ", x.dtype());
}

void require_same_device(const Tensor& a, const char* a_name, const Tensor& b, const char* b_name) {
  require_defined(a, a_name);
  require_defined(b, b_name);
  require(a.device() == b.device(), a_name, " is on ", a.device(), " but ", b_name, " is on ", b.device(),
          "; move one with to()");
}

void require_alike(const Tensor& a, const char* a_name, const Tensor& b, const char* b_name) {
  require_same_device(a, a_name, b, b_name);
  require(a.dtype() == b.dtype(), a_name, " is ", a.dtype(), " but ", b_name, " is ", b.dtype(),
          "; convert one with to()");
}

void require_index(const Tensor& x, const char* name) {
  require_defined(x, name);
  require(x.dtype() == DType::i64 || x.dtype() == DType::i32, name, " must be i64 or i32, not ", x.dtype());
}

void require_broadcasts_to(const Shape& from, const char* name, const Shape& to) {
  bool fits = from.size() <= to.size();
  for (int dim = -static_cast<int>(from.size()); fits && dim < 0; ++dim) fits = from[dim] == 1 || from[dim] == to[dim];
  require(fits, name, " has shape ", from, ", which does not broadcast to ", to);
}

void require_probability(double p, const char* name) {
  require(p >= 0 && p <= 1, name, " must be from 0 to 1, not ", p);
}

int wrap_dim(int64_t dim, const Shape& shape) {
  const auto rank = static_cast<int64_t>(shape.size());
  require(dim >= -rank && dim < rank, "dim ", dim, " is out of range for shape ", shape);
  return static_cast<int>(dim < 0 ? dim + rank : dim);
}

}  // namespace lacuna::detail
