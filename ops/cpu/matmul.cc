#include <cblas.h>
#include <semaphore.h>

#include <algorithm>

#include "lacuna/ops/detail/matmul_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"

namespace lacuna::detail {
namespace {

/// OpenBLAS has buffers for only so many calls at once, from all of the program's threads together.
template <class Call>
void in_turn(const Call& call) {
  constexpr int kMostAtOnce = 128;
  static sem_t turns;
  [[maybe_unused]] static const int started = sem_init(&turns, 0, kMostAtOnce);
  while (sem_wait(&turns) != 0) continue;  // A signal ends the wait early.
  call();
  sem_post(&turns);
}

/// Rows and columns of one matrix of the result.
struct Part {
  int64_t batch, row, rows, column, columns;
};

template <class T>
void multiply_part(const Product& p, const Part& part) {
  const T* a =
      static_cast<const T*>(p.a.data) + part.batch * p.a.batch_stride + part.row * (p.a.column_major ? 1 : p.a.pitch);
  const T* b = static_cast<const T*>(p.b.data) + part.batch * p.b.batch_stride +
               part.column * (p.b.column_major ? p.b.pitch : 1);
  T* out = static_cast<T*>(p.out.data_ptr()) + (part.batch * p.m + part.row) * p.n + part.column;
  for (int64_t row = 0; p.bias.defined() && row < part.rows; ++row)
    std::copy_n(static_cast<const T*>(p.bias.data_ptr()) + part.column, part.columns, out + row * p.n);
  const auto call = [&](auto gemm, auto gemv) {
    const auto narrow = [](int64_t size) { return static_cast<blasint>(size); };
    const bool adds = p.bias.defined() || p.addend.defined();
    if (p.n == 1) {
      // gemm would first copy the matrix.
      if (!adds) std::fill_n(out, part.rows, 0);
      return gemv(p.a.column_major ? CblasColMajor : CblasRowMajor, CblasNoTrans, narrow(part.rows), narrow(p.k), 1, a,
                  narrow(p.a.pitch), b, p.b.column_major ? 1 : narrow(p.b.pitch), 1, out, 1);
    }
    gemm(CblasRowMajor, p.a.column_major ? CblasTrans : CblasNoTrans, p.b.column_major ? CblasTrans : CblasNoTrans,
         narrow(part.rows), narrow(part.columns), narrow(p.k), 1, a, narrow(p.a.pitch), b, narrow(p.b.pitch),
         adds ? 1 : 0, out, narrow(p.n));
  };
  if constexpr (std::is_same_v<T, float>)
    call(cblas_sgemm, cblas_sgemv);
  else
    call(cblas_dgemm, cblas_dgemv);
}

/// Each thread gets whole matrices, or a strip along the longer side of one, and BLAS itself stays on that thread.
void multiply_matrices(const Product& p) {
  constexpr int64_t kProductsPerOperation = 32;
  constexpr int64_t kStripMultiple = 16;
  const int threads = cpu::threads_for(p.batch * p.m * p.n / kProductsPerOperation + 1, p.k);
  const bool by_rows = p.m >= p.n;
  const int64_t side = by_rows ? p.m : p.n;
  const int64_t strip = round_up(ceil_div(side, ceil_div(threads, p.batch)), kStripMultiple),
                strips = ceil_div(side, strip);
  const cpu::SingleThreaded blas_stays_here;
  cpu::parallel_tasks(p.batch * strips, threads, [&](int64_t task, int /*thread*/) {
    const int64_t first = task % strips * strip, length = std::min(strip, side - first);
    const Part part = by_rows ? Part{task / strips, first, length, 0, p.n} : Part{task / strips, 0, p.m, first, length};
    with_real_type(p.dtype, [&]<class T>() { in_turn([&] { multiply_part<T>(p, part); }); });
  });
}

}  // namespace

constinit const MatmulKernels MatmulKernels::cpu{multiply_matrices};

}  // namespace lacuna::detail
