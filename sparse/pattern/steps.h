#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>

#include "lacuna/sparse/pattern/entries.h"
#include "lacuna/tensor/detail/random_stream.h"

// The loop bodies from which patterns are built. Both devices compile them, so they find the same patterns. A step
// takes an item's number, or else a segment, a number k within it, and that position among those of all the segments.

namespace lacuna::detail::steps {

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

// These are atomic, and return the old value.
#ifdef __CUDA_ARCH__
__device__ inline int64_t count_one(int64_t& x) { return atomicAdd(reinterpret_cast<unsigned long long*>(&x), 1ULL); }
__device__ inline uint32_t set_bits(uint32_t& x, uint32_t bits) { return atomicOr(&x, bits); }
__device__ inline int32_t swap_in(int32_t& x, int32_t value) { return atomicExch(&x, value); }
#else
inline int64_t count_one(int64_t& x) { return std::atomic_ref(x).fetch_add(1, std::memory_order_relaxed); }
inline uint32_t set_bits(uint32_t& x, uint32_t bits) {
  return std::atomic_ref(x).fetch_or(bits, std::memory_order_relaxed);
}
inline int32_t swap_in(int32_t& x, int32_t value) {
  return std::atomic_ref(x).exchange(value, std::memory_order_relaxed);
}
#endif

LACUNA_HOST_DEVICE int bits_in(uint32_t word) {
#ifdef __CUDA_ARCH__
  return __popc(word);
#else
  return std::popcount(word);
#endif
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

struct EntryRow {
  LACUNA_HOST_DEVICE void operator()(int64_t row, int64_t /*k*/, int64_t entry) const { rows[entry] = row; }

  int64_t* rows;
};

/// To choose c of n entries is to choose how many are skipped before each: a multiset of c numbers from 0 to n - c.
/// Polya's urn makes all multisets equally likely. Draw k is one of those numbers, or repeats one of the k before it.
struct DrawSkips {
  LACUNA_HOST_DEVICE void operator()(int64_t i, int64_t k, int64_t position) const {
    const int64_t numbers = std::max<int64_t>(rows.length(i) - count, 0) + 1;
    int64_t drawn = numbers > 1 ? numbers + k : 0;
    while (drawn >= numbers) {
      const Distribution urn{Distribution::Kind::integer, stream, 0, 0, static_cast<uint64_t>(drawn)};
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

// Listed columns.

/// A hash table of a list that may repeat. Its links are places in the list plus 1, and the heads start as zeros.
struct ListedColumns {
  LACUNA_HOST_DEVICE int32_t& head(int64_t column) const { return heads[(column * kSplitMixStep) >> shift]; }
  /// Enters one.
  LACUNA_HOST_DEVICE void operator()(int64_t i) const { next[i] = swap_in(head(list[i]), static_cast<int32_t>(i + 1)); }

  const int64_t* list;
  int64_t count;
  int32_t *heads, *next;
  int shift;
};

/// Counts the listed columns that each row has. Given the offsets from that, it also writes their places in the list,
/// in any order. A row that is longer than the list is searched for each, so a hub costs no more than the list does.
struct MatchColumns {
  LACUNA_HOST_DEVICE void operator()(int64_t i, int64_t k, int64_t /*position*/) const {
    if (rows.length(i) > wanted.count) {
      if (entry_at(rows.csr, rows.row(i), wanted.list[k]) >= 0) add(i, k);
      return;
    }
    const int64_t column = rows.csr.columns[rows.begin(i) + k];
    for (int32_t link = wanted.head(column); link != 0; link = wanted.next[link - 1]) {
      if (wanted.list[link - 1] == column) add(i, link - 1);
    }
  }
  LACUNA_HOST_DEVICE void add(int64_t i, int64_t place) const {
    const int64_t before = count_one(counts[i]);
    if (offsets != nullptr) places[offsets[i] + before] = static_cast<int32_t>(place);
  }

  ListedRows rows;
  ListedColumns wanted;
  int64_t* counts;  ///< Zeros.
  const int64_t* offsets = nullptr;
  int32_t* places = nullptr;
};

struct FindMatches {
  LACUNA_HOST_DEVICE void operator()(int64_t i, int64_t /*k*/, int64_t position) const {
    entries[position] = entry_at(rows.csr, rows.row(i), list[places[position]]);
  }

  ListedRows rows;
  const int64_t* list;
  const int32_t* places;
  int64_t* entries;
};

// Columns in use, with a bit for each. The items are a pattern's entries, and then some further columns.

struct UsedColumns {
  LACUNA_HOST_DEVICE int64_t column(int64_t i) const { return i < csr.nnz ? csr.columns[i] : further[i - csr.nnz]; }
  /// Marks one.
  LACUNA_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t own = column(i);
    own >= 0 && own < csr.width ? set_bits(words[own / 32], 1U << own % 32) : set_bits(words[-1], 1);
  }

  Entries csr;
  const int64_t* further;
  uint32_t* words;  ///< Zeros. The one before them is set by a column that is out of range.
};

/// All the counts are -1 if there was such a column.
struct CountUsed {
  LACUNA_HOST_DEVICE void operator()(int64_t i) const { counts[i] = words[-1] == 0 ? bits_in(words[i]) : -1; }

  const uint32_t* words;
  int64_t* counts;
};

/// A column's new number is the count of the bits before its own.
struct NumberUsed {
  LACUNA_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t own = used.column(i), number = offsets[own / 32] + bits_in(used.words[own / 32] & ~(~0U << own % 32));
    if (i < used.csr.nnz)
      columns[i] = static_cast<int32_t>(number);
    else
      further[i - used.csr.nnz] = number;
  }

  UsedColumns used;
  const int64_t* offsets;
  int32_t* columns;
  int64_t* further;
};

struct ListUsed {
  LACUNA_HOST_DEVICE void operator()(int64_t i) const {
    int64_t next = offsets[i];
    for (uint32_t rest = words[i]; rest != 0; rest &= rest - 1) columns[next++] = 32 * i + bits_in(~rest & (rest - 1));
  }

  const uint32_t* words;
  const int64_t* offsets;
  int64_t* columns;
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
