#include <algorithm>
#include <array>
#include <numeric>

#include "lacuna/sparse/quadtree/tasks.h"
#include "lacuna/tensor/cpu/parallel.h"

namespace lacuna::detail {
namespace {

/// A team of one. Its loops go eight elements at a time, which the compiler turns into vectors.
template <class T>
struct Thread {
  static constexpr int64_t kWays = 8;

  static void for_each(int64_t count, const auto& body) {
    for (int64_t i = 0; i < count; ++i) body(i);
  }
  static T sum(T x) { return x; }
  static T max(T x) { return x; }
  static int64_t min(int64_t x) { return x; }
  static void add(T* place, T x) { *place += x; }
  static bool has(int64_t /*index*/, int64_t /*size*/, const char* /*op*/) { return true; }  // The op has checked.

  static T dot(const T* a, const T* b, int64_t width) {
    std::array<T, kWays> parts{};
    int64_t d = 0;
    for (; d + kWays <= width; d += kWays) {
#pragma GCC unroll 8
      for (int64_t way = 0; way < kWays; ++way) parts[way] += a[d + way] * b[d + way];
    }
    T total = std::accumulate(parts.begin(), parts.end(), T{0});
    for (; d < width; ++d) total += a[d] * b[d];
    return total;
  }

  static void add_scaled(T* out, T factor, const T* row, int64_t width) {
    int64_t d = 0;
    for (std::array<T, kWays> sums; d + kWays <= width; d += kWays) {
      for (int64_t way = 0; way < kWays; ++way) sums[way] = out[d + way] + factor * row[d + way];
      std::ranges::copy(sums, out + d);
    }
    for (; d < width; ++d) out[d] += factor * row[d];
  }

  static void weighted_sum(T* out, int64_t width, int64_t count, const auto& weight, const auto& row) {
    std::fill_n(out, width, 0);
    for (int64_t i = 0; i < count; ++i) add_scaled(out, weight(i), row(i), width);
  }
};

/// Calls body(batch, query, head). If tasks add to their keys' rows, one thread takes all the queries of a head.
template <class Body>
void for_queries(int64_t batch, int64_t queries, int64_t heads, int64_t cost, bool scatters, const Body& body) {
  const int64_t together = scatters ? queries : 1, parts = queries / together;
  cpu::parallel_for(batch * heads * parts, together * cost, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      for (int64_t i = 0; i < together; ++i) body(task / parts / heads, task % parts + i, task / parts % heads);
    }
  });
}

void multiply_lists(const ListedProduct& p) {
  with_real_type(p.dtype, [&]<class T>() {
    for_queries(
        p.batch, p.query_count, p.heads, p.candidates * p.width, p.result == ListedProduct::Result::table,
        [&](int64_t batch, int64_t query, int64_t head) { multiply_listed<T>(p, Thread<T>(), batch, query, head); });
  });
}

template <bool kBackward>
void run_level(const QuadTreeProblem& p) {
  with_real_type(p.dtype, [&]<class T>() {
    for_queries(p.batch, p.query_grid.rows * p.query_grid.columns, p.heads, p.candidates * p.width, kBackward,
                [&](int64_t batch, int64_t query, int64_t head) {
                  const QuadTreeTask<T, Thread<T>> task(p, {}, batch, query, head);
                  if (!kBackward) return task.forward();
                  task.backward();
                  task.scatter();
                });
  });
}

}  // namespace

constinit const QuadTreeKernels QuadTreeKernels::cpu{multiply_lists, run_level<false>, run_level<true>};

}  // namespace lacuna::detail
