#pragma once

#include <cstdint>

#include "lacuna/tensor/create.h"
#include "lacuna/tensor/tensor.h"

// Views and writes that the tape does not see. Callers have checked the arguments.

namespace lacuna::detail {

Shape contiguous_strides(const Shape& shape);
/// The product of the sizes of dimensions `first` to `last` - 1.
int64_t product(const Shape& shape, int first, int last);
/// The shape without its last `count` dimensions.
Shape leading(const Shape& shape, int count);
Shape concatenated(Shape front, const Shape& back);
/// The index of the element at a row-major position.
Shape coordinates(int64_t position, Shape shape);

/// `shift` counts elements from x's first.
Tensor view(const Tensor& x, const Shape& shape, const Shape& strides, int64_t shift = 0);
Tensor alias(const Tensor& x);
Tensor broadcast(const Tensor& x, const Shape& shape);
Tensor narrowed(const Tensor& x, int dim, int64_t begin, int64_t length);
Tensor transposed(const Tensor& x, int a, int b);
/// A view where the strides allow one, else a copy.
Tensor reshaped(const Tensor& x, const Shape& shape);
/// For an op's result that is the only view of memory that the op allocated: it does not count as a view.
Tensor owning(Tensor x);

/// Converts, broadcasts and crosses devices as needed.
void copy(const Tensor& to, const Tensor& from);
void fill(const Tensor& to, double value);
/// `to` may be a or b.
void add_into(const Tensor& to, const Tensor& a, const Tensor& b);

/// A contiguous copy.
Tensor cloned(const Tensor& x, TensorOptions options);
inline Tensor cloned(const Tensor& x) { return cloned(x, x.options()); }
/// x itself if it is contiguous and has these options, else such a copy. Undefined stays undefined.
Tensor packed(const Tensor& x, TensorOptions options);
Tensor packed(const Tensor& x, DType dtype);
Tensor packed(const Tensor& x);

template <class T>
T* elements(const Tensor& x) {
  return x.defined() ? static_cast<T*>(x.data_ptr()) : nullptr;
}

/// Whether x is contiguous and nothing else can reach its memory, so that it may be kept or overwritten.
bool is_exclusive(const Tensor& x);
/// Tells the nodes that saved x, or an alias of it, that it has changed.
void note_write(const Tensor& x);

/// Of a floating-point dtype.
int mantissa_digits(DType dtype);
/// Refuses a number that an integer or boolean dtype would change, or that a floating-point one would make infinite.
void require_representable(double value, DType dtype);
/// Refuses a dtype that does not hold all of first, first + step, ..., last exactly.
void require_whole_numbers(int64_t first, int64_t last, int64_t step, DType dtype);

}  // namespace lacuna::detail
