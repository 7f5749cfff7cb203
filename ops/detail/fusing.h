#pragma once

#include <bitset>
#include <cstdint>
#include <initializer_list>
#include <vector>

#include "lacuna/ops/detail/formulas.h"
#include "lacuna/ops/detail/reduce_kernels.h"
#include "lacuna/ops/fuse.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/tracer.h"
#include "lacuna/tensor/repeats.h"

// How ops call fuse(), and how it hears of them.

namespace lacuna::detail {

/// Whether the passes over x that fuse() saves a few elementwise ops take longer than its tracing, which no replay
/// repeats.
inline bool pays_to_fuse(const Tensor& x) {
  return x.numel() >= (x.device().is_cpu() ? 1 << 16 : 1 << 21) || is_capturing();
}

template <class Function>
auto fuse_if(bool condition, const Function& f) {
  return condition ? fuse(f, current_call().location) : f();
}

/// f(), whose ops pass over tensors as large as x, fused if that pays.
template <class Function>
auto fuse_over(const Tensor& x, const Function& f) {
  return fuse_if(pays_to_fuse(x), f);
}

using DimSet = std::bitset<kMaxRank>;

/// What an op calls in place of its kernel inside fuse(), once it has checked its arguments. Each function returns a
/// contiguous tensor that has no memory yet. Neither that nor any input may be empty.
class OpTracer : public Tracer {
 public:
  static constexpr std::size_t kMostPieces = 4;

  /// The formula is computed as for operands of dtype `in`.
  virtual Tensor apply(Formula formula, std::initializer_list<Operand> operands, DType in, const Shape& shape,
                       TensorOptions result) = 0;
  virtual Tensor convert(const Tensor& x, DType dtype) = 0;
  /// The result has x's compute dtype.
  virtual Tensor reduce(Combine how, const Tensor& x, DimSet dims, const Shape& shape) = 0;
  /// The pieces side by side along `dim`, from position `begin` on, and zeros round them.
  virtual Tensor join(const std::vector<Tensor>& pieces, int dim, int64_t begin, const Shape& shape) = 0;
  /// The table with `dim` replaced by the dimensions of the index. `op` names it if a GPU meets a bad index.
  virtual Tensor look_up(const char* op, const Tensor& table, int dim, const Tensor& index) = 0;
  /// take(), if the tracer reads by several indices itself. Otherwise the result is undefined.
  virtual Tensor take(const Tensor& /*x*/, const std::vector<Tensor>& /*indices*/) { return {}; }
};

/// The tracer that is to note an op on so many elements, or null if the op runs now.
inline OpTracer* tracer_for(int64_t numel) {
  return is_tracing() && numel > 0 ? static_cast<OpTracer*>(current_tracer()) : nullptr;
}

}  // namespace lacuna::detail
