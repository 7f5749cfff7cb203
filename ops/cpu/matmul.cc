// Dense products. A task finds one block of the result, from copies of its factors that fit the second cache.

#include <algorithm>
#include <utility>
#include <vector>

#include "lacuna/ops/detail/matmul_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"
#include "lacuna/tensor/detail/instruction_set.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/raw_array.h"

#define HWY_TARGET_INCLUDE "lacuna/ops/cpu/matmul.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// This must follow the header above.
#include "lacuna/ops/cpu/packing.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

struct Stretch {
  int64_t first, count;
};

/// The sums are of type T. So are the factors' units, which with `kPairs` are two bf16 each.
template <class T, bool kPairs>
class BlockProduct {
 public:
  explicit BlockProduct(const Product& product) : p_(product) {
    const int64_t units = ceil_div(p_.k, kInUnit), stretches = ceil_div(units, kDeepest);
    depth_ = round_up(ceil_div(units, stretches), 16);
    // The order of a sum must not depend on the threads, so they share out only the rows and the columns.
    int64_t down = ceil_div(p_.m, stretches > 1 ? kMostRows : 4 * kMostRows),
            across = ceil_div(p_.n, is_shallow() ? 8 * kMostColumns : kMostColumns);
    if (takes_whole_rows()) down = round_up(down, threads_);
    while (p_.batch * down * across % threads_ != 0 && p_.batch * down * across < kTasksForEach * threads_) {
      if (p_.m / down < 32 && p_.n / across < 2 * kPanel) break;
      ++(p_.m / down >= 32 && (is_shallow() || p_.m / down >= p_.n / across || p_.n / across < 2 * kPanel) ? down
                                                                                                           : across);
    }
    height_ = round_up(ceil_div(p_.m, down), 16);
    width_ = round_up(ceil_div(p_.n, across), across == 1 ? kLanes<T> : kPanel);
  }

  void run() const {
    const int64_t down = ceil_div(p_.m, height_), across = ceil_div(p_.n, width_), blocks = down * across;
    // Blocks are cut into slices for other threads to take, if one copy of the right factor can serve them all.
    const int64_t whole_depth = round_up(ceil_div(p_.k, kInUnit), depth_);
    const bool is_sliced = threads_ > 2 && whole_depth * width_ * int64_t{sizeof(T)} <= kMostKeptBytes;
    const int64_t wanted = is_sliced ? ceil_div(kTasksForEach * threads_, p_.batch * blocks) : 1;
    const int64_t slice = std::clamp(round_up(ceil_div(height_, wanted), 16), std::min<int64_t>(height_, 32), height_),
                  slices = ceil_div(height_, slice);
    const int64_t group = std::min(slice, group_), strip = std::min(slice, strip_),
                  totals = whole_depth > depth_ ? slice : 0, right_depth = slices > 1 ? whole_depth : depth_;
    const Buffer memory({threads_, (right_depth + group + totals) * width_ + strip * left_pitch()}, dtype_of<T>(),
                        Device::cpu());
    std::vector<Scratch> scratch;
    for (int thread = 0; thread < threads_; ++thread) {
      T *right = elements<T>(memory) + thread * memory.size(1), *left = right + right_depth * width_,
        *sums = left + strip * left_pitch();
      scratch.push_back({left, right, sums, sums + group * width_, slices > 1});
    }
    // Small matrices go several to a task.
    const int64_t count = p_.batch * blocks * slices,
                  together = blocks * slices > 1 ? 1 : ceil_div(count, int64_t{8} * threads_);
    const auto run_task = [&](int64_t task, int thread) {
      const cpu::AmxScope tiles(kPairs);
      Scratch& own = scratch[thread];
      for (int64_t at = task * together; at < std::min(count, (task + 1) * together); ++at) {
        const int64_t block = at / slices, top = block % blocks / across * height_, row = top + at % slices * slice,
                      rows = std::min({slice, top + height_ - row, p_.m - row}), column = block % across * width_;
        if (rows <= 0) continue;
        find_block(block / blocks, {row, rows}, {column, std::min(width_, p_.n - column)}, own,
                   std::exchange(own.block, block) == block);
      }
    };
    cpu::parallel_tasks(ceil_div(count, together), threads_, run_task, cpu::Sharing::in_stretches);
  }

 private:
  static constexpr int64_t kInUnit = kPairs ? 2 : 1, kPanel = SmallProduct<T>::kBestColumns;
  static constexpr int64_t kGroup = 48, kMostRows = 8 * kGroup, kMostColumns = 1024 / sizeof(T), kDeepest = 384;
  static constexpr int64_t kTasksForEach = 6, kMostKeptBytes = 1 << 20;

  /// One thread's.
  struct alignas(64) Scratch {
    T *left, *right, *sums, *totals;
    bool keeps_right;    ///< Whether `right` has room for all the terms.
    int64_t block = -1;  ///< Whose right factor it has.
  };

  /// The kernels before and after share out rows too, so each thread then finds its own in its cache.
  bool takes_whole_rows() const { return p_.batch == 1 && p_.m >= int64_t{96} * threads_; }

  /// Whether the time goes on writing the result, which is then done in long rows.
  bool is_shallow() const { return p_.k <= 16 * kInUnit; }

  /// Whether the sums of one stretch of terms are the result.
  bool is_plain() const {
    return p_.k <= depth_ * kInUnit && p_.out.dtype() == dtype_of<T>() && bias_ == nullptr && addend_ == nullptr;
  }

  /// Few rows do not repay a copy, unless the lines lie so far apart that they would share few sets of the cache.
  bool reads_right_in_place() const {
    return !kPairs && p_.b.dtype == dtype_of<T>() && !p_.b.column_major && height_ <= 128 && p_.b.pitch <= 512;
  }

  /// Rows that are a power of two apart would share a few sets of the first cache.
  int64_t left_pitch() const { return depth_ | 16; }

  void find_block(int64_t member, Stretch rows, Stretch columns, const Scratch& scratch, bool has_right) const {
    const int64_t width = round_up(columns.count, kLanes<T>);
    // So many columns are read where they are, and so many are written straight from the registers.
    const int64_t whole = width == columns.count ? width : columns.count / kPanel * kPanel;
    const int64_t unpacked = reads_right_in_place() ? whole : 0, direct = is_plain() ? whole : 0;
    for (int64_t first = 0; first < p_.k; first += depth_ * kInUnit) {
      const Stretch terms{first, std::min(depth_ * kInUnit, p_.k - first)};
      const bool is_last = first + terms.count == p_.k;
      T* right = scratch.right + (scratch.keeps_right ? first / kInUnit * width_ : 0);
      if (!has_right)
        pack_right(member, {columns.first + unpacked, columns.count - unpacked}, terms, right + unpacked * depth_);
      std::pair<const T*, int64_t> strip;
      for (int64_t top = 0; top < rows.count; top += group_) {
        const Stretch own{rows.first + top, std::min(group_, rows.count - top)};
        if (top % strip_ == 0)
          strip = left_rows(member, {own.first, std::min(strip_, rows.count - top)}, terms, scratch.left);
        const int64_t pitch = strip.second;
        const T* left = strip.first + top % strip_ * pitch;
        for (int64_t at = 0; at < width; at += kPanel) {
          const int64_t panel = std::min(kPanel, width - at), column = columns.first + at;
          SmallProduct<T, kPairs> product{scratch.sums + at,
                                          width_,
                                          left,
                                          pitch,
                                          1,
                                          right + at * depth_,
                                          panel,
                                          own.count,
                                          kPairs ? padded_units(terms) : terms.count,
                                          panel};
          if (at < unpacked) {
            product.b = static_cast<const T*>(p_.b.data) + member * p_.b.batch_stride + first * p_.b.pitch + column;
            product.b_pitch = p_.b.pitch;
          }
          if (at < direct) {
            product.c = static_cast<T*>(out_) + (member * p_.m + own.first) * p_.n + column;
            product.c_pitch = p_.n;
          } else if (is_last && !is_shallow()) {
            prefetch_result(member, own, {column, panel});
          }
          product.assign();
        }
        // Each stretch of terms is summed by itself, which keeps the error of a long sum small.
        T* totals = scratch.totals + top * width_;
        if (is_last) {
          write(member, own, {columns.first + direct, columns.count - direct}, scratch.sums + direct,
                first == 0 ? nullptr : totals);
          continue;
        }
        for (int64_t row = 0; row < own.count; ++row) {
          for_spans<T>(width,
                       [&, total = totals + row * width_, sum = scratch.sums + row * width_](auto span) HWY_ATTR {
                         span.store(total, first == 0 ? span.load(sum) : span.load(sum) + span.load(total));
                       });
        }
      }
    }
  }

  static int64_t padded_units(Stretch terms) { return round_up(ceil_div(terms.count, kInUnit), kLanes<T>); }

  /// Copies those columns of `b` as panels [depth_, kPanel], in the order in which they lie in memory.
  void pack_right(int64_t member, Stretch columns, Stretch terms, T* copy) const {
    const int64_t step = p_.b.column_major ? terms.count : kLanes<T> * kInUnit;
    for (int64_t done = 0; done < terms.count; done += step) {
      const Stretch own{terms.first + done, std::min(step, terms.count - done)};
      for (int64_t at = 0; at < columns.count; at += kPanel) {
        const Stretch part{columns.first + at, std::min(kPanel, columns.count - at)};
        const int64_t panel = round_up(part.count, kLanes<T>);
        T* to = copy + at * depth_ + done / kInUnit * panel;
        with_units(p_.b, !p_.b.column_major, member, part, own, [&](const auto& units) {
          p_.b.column_major ? units.transpose_to(to, panel, panel, padded_units(own))
                            : units.copy_to(to, panel, kPairs ? kLanes<T> : own.count, panel);
        });
      }
    }
  }

  /// Those rows of `a`, and their pitch. They are copied only if they must be.
  std::pair<const T*, int64_t> left_rows(int64_t member, Stretch rows, Stretch terms, T* copy) const {
    const Matrices& a = p_.a;
    const auto* start = static_cast<const std::byte*>(a.data) +
                        element_size(a.dtype) * (member * a.batch_stride + rows.first * a.pitch + terms.first);
    const bool is_in_units = !kPairs ? a.dtype == dtype_of<T>()
                                     : a.dtype == DType::bf16 && terms.count % (2 * kLanes<T>) == 0 &&
                                           a.pitch % 2 == 0 && reinterpret_cast<std::uintptr_t>(start) % sizeof(T) == 0;
    if (!a.column_major && is_in_units) return {reinterpret_cast<const T*>(start), a.pitch / kInUnit};
    const int64_t depth = padded_units(terms);
    with_units(a, a.column_major, member, rows, terms, [&](const auto& units) {
      a.column_major ? units.transpose_to(copy, left_pitch(), depth, round_up(rows.count, kLanes<T>))
                     : units.copy_to(copy, left_pitch(), rows.count, depth);
    });
    return {copy, left_pitch()};
  }

  /// Calls body(Units) for the terms of some rows of `a` or columns of `b`.
  template <class Body>
  static void with_units(const Matrices& x, bool has_a_line_for_each_term, int64_t member, Stretch own, Stretch terms,
                         const Body& body) {
    const Stretch lines = has_a_line_for_each_term ? terms : own, places = has_a_line_for_each_term ? own : terms;
    with_stored_type<T>(x.dtype, [&]<class Stored>() {
      const Stored* data =
          static_cast<const Stored*>(x.data) + member * x.batch_stride + lines.first * x.pitch + places.first;
      if constexpr (!kPairs) {
        body(Units<T, Stored>{data, x.pitch, lines.count, places.count});
      } else if constexpr (!std::is_same_v<Stored, hwy::float16_t>) {
        has_a_line_for_each_term ? body(Units<T, Stored, Pairing::across>{data, x.pitch, lines.count, places.count})
                                 : body(Units<T, Stored, Pairing::along>{data, x.pitch, lines.count, places.count});
      }
    });
  }

  void prefetch_result(int64_t member, Stretch rows, Stretch columns) const {
    const int64_t size = element_size(p_.out.dtype());
    const char* corner = static_cast<const char*>(out_) + ((member * p_.m + rows.first) * p_.n + columns.first) * size;
    for (int64_t row = 0; row < rows.count; ++row) {
      for (int64_t at = 0; at < columns.count * size; at += 64)
        __builtin_prefetch(corner + row * p_.n * size + at, 1, 2);
    }
  }

  void write(int64_t member, Stretch rows, Stretch columns, const T* sums, const T* totals) const {
    const T* bias = bias_ == nullptr ? nullptr : bias_ + columns.first;
    with_stored_type<T>(p_.out.dtype(), [&]<class Stored>() HWY_ATTR {
      for (int64_t row = 0; row < rows.count; ++row) {
        const int64_t place = (member * p_.m + rows.first + row) * p_.n + columns.first;
        const T *sum = sums + row * width_, *total = totals == nullptr ? nullptr : totals + row * width_;
        const Stored* addend = addend_ == nullptr ? nullptr : static_cast<const Stored*>(addend_) + place;
        for_spans<T>(columns.count, [=, out = static_cast<Stored*>(out_) + place](auto span) HWY_ATTR {
          Vec<T> x = span.load(sum);
          if (total != nullptr) x += span.load(total);
          if (bias != nullptr) x += span.load(bias);
          if (addend != nullptr) x += load_as(span, addend);
          if constexpr (kPairs && std::is_same_v<Stored, hwy::bfloat16_t>)
            hn::StoreN(hn::BitCast(Tag<Stored>(), pairs_along(x, x)), Tag<Stored>(), out + span.begin, span.count);
          else
            store_as(span, out, x);
        });
      }
    });
  }

  static constexpr int64_t kProductsPerOperation = 32;

  const Product& p_;
  void *const out_ = p_.out.data_ptr(), *const addend_ = elements<void>(p_.addend);
  const T* const bias_ = elements<T>(p_.bias);
  const int threads_ = cpu::threads_for(p_.batch * p_.m * round_up(p_.n, kLanes<T>) / kProductsPerOperation + 1, p_.k);
  const int64_t group_ = is_shallow() && p_.n > kMostColumns ? 16 : kGroup;
  /// So many rows of `a` are copied at once. Memory gives up short pieces of many lines only slowly.
  const int64_t strip_ = p_.a.column_major ? 4 * kGroup : group_;
  int64_t height_ = 0, width_ = 0, depth_ = 0;  // Of a block, and of a stretch of terms in units.
};

void multiply_matrices(const Product& p) {
  if constexpr (kHasPairs) {
    if (p.dtype == DType::bf16 && multiplies_bf16()) return BlockProduct<float, kHasPairs>(p).run();
  }
  with_real_type(compute_dtype(p.dtype), [&]<class T>() { BlockProduct<T, false>(p).run(); });
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

constinit const MatmulKernels MatmulKernels::cpu{LACUNA_BEST_TARGET(multiply_matrices)};

}  // namespace lacuna::detail
#endif
