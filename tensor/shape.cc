#include "lacuna/tensor/shape.h"

#include <algorithm>
#include <ostream>

#include "lacuna/tensor/detail/check.h"

namespace lacuna {

using detail::require;

Shape::Shape(const int64_t* first, const int64_t* last) {
  require(last - first <= kMaxRank, "a shape has at most ", kMaxRank, " dimensions, not ", last - first);
  std::copy(first, last, sizes_.begin());
  rank_ = static_cast<int>(last - first);
}

int64_t Shape::numel() const {
  // Zeros are left out of the overflow check, because strides are products of the other sizes.
  int64_t product = 1;
  bool has_zero = false;
  for (const int64_t size : *this) {
    require(size >= 0, "shape ", *this, " has a negative size");
    has_zero |= size == 0;
    require(size == 0 || !__builtin_mul_overflow(product, size, &product), "shape ", *this,
            " has more than 2^63 elements");
  }
  return has_zero ? 0 : product;
}

void Shape::insert(int dim, int64_t size) {
  require(rank_ < kMaxRank, "a shape has at most ", kMaxRank, " dimensions, and ", *this, " cannot take another");
  if (dim < -rank_ - 1 || dim > rank_) refuse(dim);
  const int at = dim < 0 ? dim + rank_ + 1 : dim;
  for (int later = rank_++; later > at; --later) sizes_[later] = sizes_[later - 1];
  sizes_[at] = size;
}

void Shape::erase(int dim) {
  for (int at = position(dim); at + 1 < rank_; ++at) sizes_[at] = sizes_[at + 1];
  --rank_;
}

bool Shape::operator==(const Shape& other) const { return std::ranges::equal(*this, other); }

void Shape::refuse(int dim) const { detail::fail("dim ", dim, " is out of range for shape ", *this); }

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  const char* separator = "";
  stream << '[';
  for (const int64_t size : shape) {
    stream << separator << size;
    separator = ", ";
  }
  return stream << ']';
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  const Shape& shorter = a.size() < b.size() ? a : b;
  Shape result = a.size() < b.size() ? b : a;
  for (int dim = -static_cast<int>(shorter.size()); dim < 0; ++dim) {
    if (result[dim] == 1) result[dim] = shorter[dim];
    require(shorter[dim] == 1 || shorter[dim] == result[dim], "shapes ", a, " and ", b, " do not broadcast");
  }
  return result;
}

}  // namespace lacuna
