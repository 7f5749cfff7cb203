#pragma once

#include <algorithm>
#include <cstdint>

#include "lacuna/sparse/pattern/csr_kernels.h"
#include "lacuna/tensor/detail/random_stream.h"

// The loop bodies from which patterns are built. Both devices compile them, so they find the same patterns. A step
// takes an item's number, or else a segment, a number k within it, and that position among those of all the segments.

namespace lacuna::detail::steps {

using std::int32_t;
using std::int64_t;

/// The first place from `begin` to `end` whose sorted value is at least this.
template <class T>
LACUNA_HOST_DEVICE int64_t first_at_least(const T* sorted, int64_t begin, int64_t end, int64_t value) {
  int64_t count = end - begin;
  for (; count > 1; count -= count / 2) begin += sorted[begin + count / 2 - 1] < value ? count / 2 : 0;
  return count == 1 && sorted[begin] < value ? begin + 1 : begin;
}

/// The number of the entry at a place, or -1.
LACUNA_HOST_DEVICE int64_t entry_at(const Entries& csr, int64_t row, int64_t column) {
  const int64_t end = csr.offsets[row + 1], found = first_at_least(csr.columns, csr.offsets[row], end, column);
  return found < end && csr.columns[found] == column ? found : -1;
}

/// The rows that an index lists, or without one all of them.
struct ListedRows {
  LACUNA_HOST_DEVICE int64_t row(int64_t i) const { return index == nullptr ? i : index[i]; }
  LACUNA_HOST_DEVICE int64_t begin(int64_t i) const { return csr.offsets[row(i)]; }
  LACUNA_HOST_DEVICE int64_t length(int64_t i) const { return csr.offsets[row(i) + 1] - begin(i); }

  Entries csr;
  const int64_t* index;
};

// Lengths of segments.

/// It is -1 for a row that does not exist.
struct RowLength {
  LACUNA_HOST_DEVICE void operator()(int64_t i) const {
    lengths[i] = rows.row(i) < 0 || rows.row(i) >= rows.csr.rows ? -1 : std::min(rows.length(i), most);
  }

  ListedRows rows;
  int64_t most;
  int64_t* lengths;
};

/// Of a group of neighbouring segments.
struct GroupLength {
  LACUNA_HOST_DEVICE void operator()(int64_t i) const { lengths[i] = offsets[groups[i + 1]] - offsets[groups[i]]; }

  const int64_t *groups, *offsets;
  int64_t* lengths;
};

// Searches and checks.

/// Where each multiple of the stride would stand among sorted keys.
struct Bound {
  LACUNA_HOST_DEVICE void operator()(int64_t i) const { places[i] = first_at_least(keys, 0, count, i * stride); }

  const int64_t* keys;
  int64_t count, stride;
  int64_t* places;
};

struct Find {
  LACUNA_HOST_DEVICE void operator()(int64_t i) const { entries[i] = entry_at(csr, rows[i], columns[i]); }

  Entries csr;
  const int64_t *rows, *columns;
  int64_t* entries;
};

struct CheckIndex {
  LACUNA_HOST_DEVICE void operator()(int64_t i) const {
    if (index[i] < 0 || index[i] >= size) *fault = true;
  }

  const int64_t* index;
  int64_t size;
  bool* fault;
};

/// Takes each offset and each entry. It reads within the arrays, whatever they hold.
struct CheckCsr {
  LACUNA_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t* offsets = csr.offsets;
    if (i <= csr.rows && (offsets[0] != 0 || (i < csr.rows ? offsets[i] > offsets[i + 1] : offsets[i] != csr.nnz)))
      *fault = true;
    if (i > 0 && i < csr.nnz && csr.columns[i - 1] >= csr.columns[i] &&
        offsets[first_at_least(offsets, 0, csr.rows, i)] != i)
      *fault = true;
  }

  Entries csr;
  bool* fault;
};

// Rows and samples of them.

/// To choose c of n entries is to choose how many are skipped before each: a multiset of c numbers from 0 to n - c.
/// Polya's urn makes all multisets equally likely. Draw k is one of those numbers, or repeats one of the k before it.
struct DrawSkips {
  LACUNA_HOST_DEVICE void operator()(int64_t i, int64_t k, int64_t position) const {
    const int64_t numbers = std::max<int64_t>(rows.length(i) - count, 0) + 1;
    int64_t drawn = numbers > 1 ? numbers + k : 0;
    while (drawn >= numbers) {
      const Distribution urn{Distribution::Kind::integer, stream, 0, 0, static_cast<std::uint64_t>(drawn)};
      drawn = urn.sample<int64_t>(position - k + drawn - numbers);
    }
    skips[position] = static_cast<int32_t>(drawn);
  }

  ListedRows rows;
  int64_t count;
  RandomStream stream;
  int32_t* skips;
};

/// The skips are sorted within each row. They and `entries` may be null.
struct CopyRows {
  LACUNA_HOST_DEVICE void operator()(int64_t i, int64_t k, int64_t position) const {
    const int64_t entry = rows.begin(i) + k + (skips == nullptr ? 0 : skips[position]);
    columns[position] = rows.csr.columns[entry];
    if (entries != nullptr) entries[position] = entry;
  }

  ListedRows rows;
  const int32_t* skips;
  int32_t* columns;
  int64_t* entries;
};

// Columns.

/// Finds the stretch of the wanted columns that each entry of a row matches. A row that is longer than that list is
/// searched for each of them instead, so a hub costs no more than the list does.
struct MatchColumns {
  LACUNA_HOST_DEVICE void operator()(int64_t i, int64_t k, int64_t position) const {
    int64_t first = k, end = k;
    if (rows.length(i) > count) {
      if (entry_at(rows.csr, rows.row(i), wanted[k]) >= 0) ++end;
    } else {
      const int64_t column = rows.csr.columns[rows.begin(i) + k], *bucket = buckets + (column >> shift);
      end = first = first_at_least(wanted, bucket[0], bucket[1], column);
      while (end < bucket[1] && wanted[end] == column) ++end;
    }
    firsts[position] = static_cast<int32_t>(first), lengths[position] = end - first;
  }

  ListedRows rows;
  const int64_t* wanted;  ///< Sorted.
  int64_t count;
  const int64_t* buckets;  ///< Their Bounds, with a stride of 2^shift.
  int shift;
  int32_t* firsts;
  int64_t* lengths;
};

/// Gives each match the place that its column had before the wanted ones were sorted.
struct NumberMatches {
  LACUNA_HOST_DEVICE void operator()(int64_t i, int64_t k, int64_t position) const {
    columns[position] = static_cast<int32_t>(places[firsts[i] + k]);
  }

  const int32_t* firsts;
  const int64_t* places;
  int32_t* columns;
};

// Pieces of long rows.

struct CountPieces {
  LACUNA_HOST_DEVICE void operator()(int64_t row) const {
    const int64_t length = offsets[row + 1] - offsets[row];
    counts[row] = length > piece_length ? ceil_div(length, piece_length) : 0;
  }

  const int64_t* offsets;
  int64_t piece_length;
  int64_t* counts;
};

/// Each is its row, and the entries before it.
struct ListPieces {
  LACUNA_HOST_DEVICE void operator()(int64_t row, int64_t k, int64_t position) const {
    pieces[2 * position] = row, pieces[2 * position + 1] = k * piece_length;
  }

  int64_t piece_length;
  int64_t* pieces;
};

}  // namespace lacuna::detail::steps
