#pragma once

#include "lacuna/sparse/attention/cuda/score_functions.cuh"
#include "lacuna/sparse/attention/cuda/tiles/position_shares.cuh"

// Tile kernels apply the score rule to 16 x 16 pairs at a time. That is enough to hide the rule's branches,
// and few enough that its temporaries fit in the registers.

namespace lacuna::detail::cuda {

using Square = Fragment<16>;

template <class ValueAt>
__device__ Square square_of(const ValueAt& value_at) {
  Square square;
  square.for_each([&](float& x, int, int, int i) { x = value_at(i); });
  return square;
}

__device__ inline Square operator+(Square a, Square b) {
  return square_of([&](int i) { return __fadd_rn(a[i], b[i]); });
}
__device__ inline Square operator-(Square a, Square b) {
  return square_of([&](int i) { return a[i] - b[i]; });
}
__device__ inline Square operator*(Square a, Square b) {
  return square_of([&](int i) { return a[i] * b[i]; });
}
__device__ inline Square magnitude(Square a) {
  return square_of([&](int i) { return magnitude(a[i]); });
}
__device__ inline Square mul_add(Square a, Square b, Square c) {
  return square_of([&](int i) { return mul_add(a[i], b[i], c[i]); });
}
__device__ inline Square mul_sub(Square a, Square b, Square c) {
  return square_of([&](int i) { return mul_sub(a[i], b[i], c[i]); });
}

template <int kTile>
__device__ Square& square_in(Fragment<kTile>& tile, int column) {
  return reinterpret_cast<Square&>(tile.values[column / 2]);
}

/// Where one head's biases start.
struct BiasStarts {
  BiasStarts() = default;
  __device__ BiasStarts(const AttentionProblem& p, const Head& head)
      : bias(p.rule.bias.start(head)),
        key_bias(p.rule.key_bias.start(head)),
        gradient(p.rule.bias.row_stride == 0 ? nullptr : p.rule.bias.grad_of<float>(head)) {}

  int64_t bias, key_bias;
  float* gradient;
};

/// The pairs of a warp's square that starts at this column of the tile at `left`. Biases are read where they are, in
/// any dtype and layout, and only at the pattern's entries. Code for fewer than all the terms takes none.
template <class T, int kTile, bool kOwnsKeys, Terms kChosenFor>
struct SquarePairs {
  static constexpr Terms kTerms = kChosenFor;

  __device__ Square all(const Number& number) const { return same(number.narrow); }
  __device__ Square of_head(const HeadTable& table) const { return same(table.at<float>(band.head)); }
  __device__ Square tanh(Square x) const {
    return square_of([&](int i) { return tanh_for<T>(x[i]); });
  }

  __device__ float total(Square x) const { return (x[0] + x[1] + (x[2] + x[3])) + (x[4] + x[5] + (x[6] + x[7])); }

  __device__ Square biases() const {
    Square sums{};
    const auto add = [&](const PairTable& table, int64_t start) {
      const auto add_from = [&](const auto* data) {
        for_entries(table, [&](int i, int64_t at) { sums[i] += static_cast<float>(__ldg(data + start + at)); });
      };
      if (!table.defined()) return;
      table.dtype == DType::f32 ? add_from(static_cast<const float*>(table.data))
                                : add_from(static_cast<const T*>(table.data));
    };
    if constexpr (kTerms == Terms::any) add(rule.bias, starts.bias), add(rule.key_bias, starts.key_bias);
    return sums;
  }

  __device__ void add_to_bias_gradient(Square score_grads) const {
    if (starts.gradient != nullptr)
      for_entries(rule.bias, [&](int i, int64_t at) { atomicAdd(starts.gradient + at, score_grads[i]); });
  }

  /// The tile's distance is rounded first, so that each pass finds the same bits however far the keys are. Code for one
  /// term is spared that, which takes many registers: it is given only distances that a float holds exactly.
  __device__ Square distances() const {
    const int own = kSign * (own_diagonal() - strip());
    const auto within = [&](int i) { return static_cast<float>(kSign * (column + diagonal(i))); };
    if constexpr (kTerms == Terms::any) {
      const auto corner = static_cast<float>(tile_distance());
      return square_of([&](int i) { return corner + (static_cast<float>(own) + within(i)); });
    }
    const auto first = static_cast<float>(static_cast<int>(tile_distance()) + own);
    return square_of([&](int i) { return first + within(i); });
  }

  __device__ Square by_distance(const HeadTable& table) const {
    const int radius = static_cast<int>(table.radius()), middle = near_distance(radius);
    const float* values = static_cast<const float*>(table.data) + band.head.query * table.length + radius;
    const auto at = [&](int distance) { return __ldg(values + max(-radius, min(distance, radius))); };
    if (abs(middle) >= radius + 15) return same(at(middle));
    return square_of([&](int i) { return at(middle + kSign * (own_diagonal() + diagonal(i))); });
  }

  /// Near the middle of the table, each lane first gathers one of the square's 31 diagonals.
  __device__ void add_by_distance(const HeadTable& table, Square x, TermSums<float>& sums) const {
    const int radius = static_cast<int>(table.radius()), middle = near_distance(radius);
    const int lane = threadIdx.x % kWarp, gathered = lane - 15;
    if (abs(middle) >= radius + 15) {
      const float sum = total(x);
      sums.far_before += middle < 0 ? sum : 0, sums.far_after += middle < 0 ? 0 : sum;
      return;
    }
    float sum = 0;
#pragma unroll 2
    for (int turn = 0; turn < 4; ++turn) {
      // Each eight lanes read other columns, so every lane has one reader, and knows which diagonal that gathers.
      const int quarter = (lane / 8 + turn) % 4, readers = (lane - turn) & 3;
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const int apart = readers - ((own_diagonal() + odd + 15) >> 3);
        float offered = x[odd] + x[odd + 6];
        const float before = x[odd + 2], after = x[odd + 4];
        offered = apart == -1 ? before : offered;
        offered = apart == 1 ? after : offered;
        offered = abs(apart) > 1 ? 0 : offered;
        sum += __shfl_sync(kWholeWarp, offered, 4 * ((2 * quarter + odd - gathered) & 7) + quarter);
      }
    }
    sums.add_by_distance(table, band.head, middle + kSign * min(gathered, 15), sum);
  }

  __device__ LinkedPair linked(int i) const {
    const int half = Square::half(i);
    int own = static_cast<int>(band.row(half)), streamed = left + Square::first_column(),
        step = column + Square::offset(i);
    const bool exists = is_whole || mask.has(half, step);
    if (!is_whole) streamed = min(streamed + step, streamed_rows - 1), step = 0;
    own = min(own, own_rows - 1);
    const Head& head = band.head;
    const LinkedShares &of_row = shares.rows[half], &of_column = shares.columns[i / 4 * 2 + i % 2];
    if constexpr (kOwnsKeys) {
      return {head.batch, head.query, streamed, step,   own,    0,          i,
              is_whole,   false,      exists,   exists, checks, &of_column, &of_row};
    } else {
      return {head.batch, head.query, own,    0,      streamed, step,    i,
              false,      is_whole,   exists, exists, checks,   &of_row, &of_column};
    }
  }

  const ScoreRule& rule;
  const Band<kTile>& band;
  const BiasStarts& starts;
  const TileMask<kTile>& mask;
  int left, column;
  /// For a score function: the sizes of the own and the streamed side, and whether all the tile's pairs exist.
  int own_rows, streamed_rows;
  bool is_whole, checks;
  typename PositionShares<kTile, kOwnsKeys>::OfSquare shares;

  // Distances grow with the column, unless the rows are the keys.
  static constexpr int kSign = kOwnsKeys ? -1 : 1;

  __device__ static Square same(float value) {
    return square_of([&](int) { return value; });
  }
  /// An element's column less its row, counted from the thread's first; and the first's, in the square.
  __device__ static constexpr int diagonal(int i) { return Square::offset(i) - 8 * Square::half(i); }
  __device__ static int own_diagonal() { return Square::first_column() - static_cast<int>(threadIdx.x % kWarp / 4); }
  __device__ int strip() const { return band.warp * 16 % kTile; }

  __device__ int64_t tile_distance() const {
    const int top = band.top + band.group() * kTile;
    return kOwnsKeys ? rule.distance(left, top) : rule.distance(top, left);
  }

  /// That of the square's main diagonal, or a smaller one that leaves all the square as far beyond the radius.
  __device__ int near_distance(int radius) const {
    const int64_t reach = radius + 2 * kTile;
    return static_cast<int>(max(-reach, min(tile_distance(), reach))) + kSign * (column - strip());
  }

  /// Calls body(i, place in a table's matrix) for each element in the pattern.
  template <class Body>
  __device__ void for_entries(const PairTable& table, const Body& body) const {
    const int64_t own_stride = kOwnsKeys ? table.column_stride : table.row_stride,
                  stride = kOwnsKeys ? table.row_stride : table.column_stride;
    const int64_t first = band.row(0) * own_stride + (left + column + Square::first_column()) * stride;
#pragma unroll
    for (int i = 0; i < Square::kSize; ++i) {
      if (mask.has(Square::half(i), column + Square::offset(i)))
        body(i, first + 8 * Square::half(i) * own_stride + Square::offset(i) * stride);
    }
  }
};

}  // namespace lacuna::detail::cuda
