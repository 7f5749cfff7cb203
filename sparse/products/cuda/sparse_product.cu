// A thread takes one pair of entries that meet, so a hub costs what its pairs do.

#include "lacuna/ops/detail/index_kernels.h"
#include "lacuna/sparse/pattern/cuda/segments.cuh"
#include "lacuna/sparse/products/sparse_product_kernels.h"
#include "lacuna/tensor/settings.h"

namespace lacuna::detail {
namespace {

using namespace cuda;
using enum SparseProductSums::Matrix;

struct MetColumn {
  __device__ void operator()(int64_t entry, int64_t k, int64_t pair) const {
    columns[pair] = b.columns[b.offsets[met[entry]] + k];
  }

  const int32_t* met;
  Entries b;
  int32_t* columns;
};

CsrBuffers find_product_pattern(const Meetings& m) {
  const Buffer columns({m.by_row.total}, DType::i32, device());
  for_positions(m.by_entry, MetColumn{m.a.columns, m.b, elements<int32_t>(columns)});
  return merge_rows(m.by_row, elements<int32_t>(columns), m.b.width);
}

/// Adds a pair's product to its entry of the result, or if there are lists for them, notes both.
template <class T>
struct Term {
  __device__ void operator()(int64_t in_a, int64_t k, int64_t pair) const {
    const int64_t in_b = p.meetings.b.offsets[p.meetings.a.columns[in_a]] + k;
    const int64_t in_c = steps::entry_at(p.c, p.a_rows[in_a], p.meetings.b.columns[in_b]);
    const auto factor = [&](int operand, int64_t entry) {
      return operand == p.result ? T{1} : static_cast<const T*>(p.values[operand])[entry];
    };
    const T term = factor(kA, in_a) * factor(kB, in_b) * factor(kC, in_c);
    const int64_t target = p.result == kA ? in_a : p.result == kB ? in_b : in_c;
    if (terms == nullptr)
      atomicAdd(sums + target, term);
    else
      terms[pair] = term, targets[pair] = target;
  }

  SparseProductSums p;
  T *sums, *terms;
  int64_t* targets;
};

void find_product_sums(const SparseProductSums& p) {
  const int64_t pairs = p.meetings.by_entry.total;
  const int64_t size = p.result == kA ? p.meetings.a.nnz : p.result == kB ? p.meetings.b.nnz : p.c.nnz;
  void* sums = p.values[p.result];
  gpu::fill_bytes(current_device(), sums, 0, size * element_size(p.dtype));
  // Only scatter_add keeps long sums from drifting, and can add in a fixed order.
  Buffer terms, targets;
  if (p.most_terms > kMostTerms || is_deterministic())
    terms = Buffer({pairs}, p.dtype, device()), targets = Buffer({pairs}, DType::i64, device());
  with_real_type(p.dtype, [&]<class T>() {
    for_positions(p.meetings.by_entry,
                  Term<T>{p, static_cast<T*>(sums), elements<T>(terms), elements<int64_t>(targets)});
  });
  if (!terms.defined()) return;
  IndexKernels::cuda.scatter_add(
      {"matmul", sums, terms.data_ptr(), elements<int64_t>(targets), true, 1, size, pairs, 1, p.dtype});
}

}  // namespace

const SparseProductKernels SparseProductKernels::cuda{find_product_pattern, find_product_sums, multiply_with_cusparse};

}  // namespace lacuna::detail
