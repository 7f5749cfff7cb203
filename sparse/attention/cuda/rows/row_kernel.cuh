#pragma once

#include "lacuna/sparse/attention/cuda/entry_pair.cuh"
#include "lacuna/sparse/attention/kernels/problem.h"
#include "lacuna/sparse/products/cuda/lanes.cuh"

// Attention entry by entry, for scattered patterns and for what the tile kernels do not take. It is bound by gathers.
// A team of lanes takes one line of one head, each lane holding 16 bytes of a vector. Backward goes along the rows
// for q's gradient and then along the columns for the others, so only bias gradients need atomics.

namespace lacuna::detail::cuda {

enum class Pass { forward, rows, columns };

/// A narrow head fills only a few lanes, so its team takes fewer entries at a time, and a warp takes more heads.
constexpr int kNarrowSlots = 2;
/// With options, the work on an entry's numbers outweighs that on its rows, so each lane of a team of four takes one.
constexpr int kBusySlots = 4;

/// What the pass along the columns needs of each query, which it thus finds in one gather.
template <class Real>
struct alignas(4 * sizeof(Real)) RowRecord {
  Statistics<Real> saved;
  Real delta, padding = 0;
};

/// How one launch shares out its work.
struct Split {
  static constexpr bool kIsSelected = false;
  struct Line {};

  RowLists lists;
  int64_t lines;  ///< Of one matrix.
  int64_t first_head;
  int64_t together;  ///< Each layer of the grid has so many heads, which neighbouring teams take.
  Lanes team;
  /// A vector wider than a warp holds is written in slices, each by a team that works out the scores for itself.
  int slices;
  /// What the pieces of long lines leave to be merged: [heads, pieces, width] for each result, and their statistics.
  void *partials[2], *statistics;
  void* records;  ///< [B * H, M], or [M, B * H] if the heads lie side by side.
  bool side_by_side;

  __host__ __device__ int64_t tasks() const { return (lists.piece_count + lines) * together * slices; }
};

/// `Work` is a Split, or one for a selection, whose Line then stands for the lists.
template <class T, Pass kPass, Variant kVariant, int kSlots, class Work>
class Team {
 public:
  using Real = Compute<T>;
  static constexpr int kPack = kPerLane<T>;
  using Values = Pack<Real, kPack>;
  static constexpr bool kByRow = kPass != Pass::columns, kExtras = kVariant != Variant::plain,
                        kSliced = kVariant == Variant::sliced;

  /// Pieces come first, since they are the longest tasks.
  __device__ Team(const AttentionProblem& problem, const Work& split, int64_t task, bool exists)
      : p_(problem), rule_(problem.rule), split_(split), team_{team_of(split)} {
    column_ = ((kSliced ? take_digit(task, split.slices) * team_.size : 0) + team_.lane()) * kPack;
    const int64_t own_head = blockIdx.y * split.together + take_digit(task, split.together);
    head_ = problem.head(split.first_head + own_head);
    if constexpr (Work::kIsSelected) {
      selected_ = typename Work::Line(split, kByRow, problem.pattern_matrix(head_.flat), task);
      own_ = selected_.own, count_ = selected_.count, has_work_ = kByRow || count_ > 0, skipped_ = 0, piece_ = -1;
    } else {
      const RowLists& lists = split.lists;
      const int64_t first_line = problem.pattern_matrix(head_.flat) * split.lines;
      const bool is_piece = task < lists.piece_count;
      line_ = is_piece ? lists.pieces[task].row : first_line + task - lists.piece_count;
      own_ = line_ - first_line;
      skipped_ = is_piece ? static_cast<int>(lists.pieces[task].skipped) : 0;
      const int64_t length = lists.length(line_);
      count_ = static_cast<int>(min(length - skipped_, lists.piece_length));
      has_work_ = is_piece ? own_ >= 0 && own_ < split.lines : length <= lists.piece_length;
      piece_ = is_piece ? own_head * lists.piece_count + task : -1;
    }
    has_work_ = has_work_ && exists;
    if (!has_work_) own_ = count_ = 0;
    first_query_ = head_.flat * problem.q.rows;
    if (!kExtras) return;
    if (rule_.bias.defined()) bias_start_ = rule_.bias.start(head_);
    if (rule_.key_bias.defined()) key_bias_start_ = rule_.key_bias.start(head_);
    if (rule_.entry_bias.defined()) entry_bias_start_ = rule_.entry_bias.start(head_);
    if (rule_.mask.defined()) mask_start_ = rule_.mask.start(head_);
  }

  __device__ void run() {
    if (!__any_sync(kWholeWarp, has_work_)) return;
    if constexpr (kPass == Pass::forward)
      forward();
    else
      backward();
  }

 private:
  /// A size that the linker knows spares the shuffles their loops.
  __device__ static Lanes team_of(const Work& split) {
    Lanes team = split.team;
    if constexpr (kIsLinked) team.size = linked_team();
    return team;
  }

  using Loaded = uint4[kSlots];
  static constexpr Duty kDuty = kByRow ? kQueriesDuty : kKeysDuty;

  /// Up to kSlots entries: this lane's part of their rows, and the scalars of the one in its slot.
  struct Batch {
    Loaded firsts, seconds;  // Of k and v, or of q and out_grad.
    unsigned present;        // A bit for each slot that has an entry.
    bool has_entry;
    int other;
    int64_t query, key, position;
    Score<Real> score;
    Real given;  // To the score function.
    RowRecord<Real> record;
  };

  __device__ void forward() {
    Values out{};
    Real top = -kInfinity<Real>, total = 0;
    for_batches([&](const Batch& batch, const Values&) {
      const Real previous = top;
      top = fmax(top, team_.combine_slots(batch.score.value, Larger()));
      const Real shift = finite_top(top), kept = exponential(previous - shift);
      const Real weight = exponential(batch.score.value - shift);
      total = total * kept + weight;
      for (Real& value : out.values) value *= kept;
      add_rows(out, weight * dropout_factor(batch), batch.seconds, batch.present);
    });
    Statistics<Real> saved;
    const Real factor = finish_row(rule_, head_, skipped_ == 0, top, team_.combine_slots(total, Plus()), saved);
    for (Real& value : out.values) value *= factor;
    if (column_ == 0 && has_work_)
      (piece_ < 0 ? statistics(own_) : static_cast<Statistics<Real>*>(split_.statistics)[piece_]) = saved;
    write(p_.out, 0, out);
  }

  __device__ void backward() {
    const T* own_row = (kByRow ? p_.out_grad : p_.v).template row<T>(head_, own_);
    const Values own_second = unpacked(load(own_row, p_.v.width));
    RowRecord<Real> own_record{};
    if constexpr (kByRow) {
      own_record.saved = statistics(own_);  // First, so that the loads of the product hide its wait.
      const Real product = team_.combine(part_of_dot(own_row, p_.out.row<T>(head_, own_), p_.v.width), Plus());
      own_record.delta = p_.delta_of(first_query_ + own_, product);
      if (column_ == 0 && skipped_ == 0 && has_work_) {
        record_of(own_) = own_record;
        if (p_.deltas != nullptr) static_cast<Real*>(p_.deltas)[first_query_ + own_] = own_record.delta;
      }
    }
    Values first_grad{}, v_grad{};
    Real score_grad_total = 0;
    TermSums<Real> term_sums;
    LinkedSums<kUsesProduct> product_sums;
    LinkedSums<kUsesScore> score_sums;
    Real* const bias_grad = has_terms() && rule_.bias.row_stride != 0 ? rule_.bias.grad_of<Real>(head_) : nullptr;
    Real* const entry_grad = has_terms() ? rule_.entry_bias.grad_of<Real>(head_) : nullptr;
    for_batches([&](const Batch& batch, const Values& own_first) {
      const Statistics<Real> saved = kByRow ? own_record.saved : batch.record.saved;
      const Real delta = kByRow ? own_record.delta : batch.record.delta;
      const Real slope = dots(own_second, own_row, batch.seconds, kByRow ? p_.v : p_.out_grad, batch.other);
      const Real probability = exponential(batch.score.value - saved.top) * saved.inverse,
                 factor = dropout_factor(batch);
      Real score_grad = score_gradient(probability, factor * slope, delta);
      if (has(kUsesScore)) score_grad = score_sums.add_score(p_, linked(batch), kDuty, score_grad, batch.given);
      const EntryPair<T> pair{head_, rule_.distance(batch.query, batch.key)};
      const Real product_grad =
          has_terms() ? product_gradient(rule_, score_grad, batch.score.capped, pair) : score_grad;
      if (has(kUsesProduct))
        differentiate_products(first_grad, product_sums, batch, own_first, product_grad * rule_.scale.as<Real>());
      else
        add_rows(first_grad, product_grad, batch.firsts, batch.present);
      if constexpr (!kByRow) {
        add_rows(v_grad, probability * factor, batch.seconds, batch.present);
        if (!has_terms() || !counts(batch)) return;
        score_grad_total += score_grad;
        if (bias_grad != nullptr) atomicAdd(bias_grad + rule_.bias.place(batch.query, batch.key), score_grad);
        if (entry_grad != nullptr) atomicAdd(entry_grad + entry_bias_offset(batch), score_grad);
        add_to_term_gradients(rule_, score_grad, pair, term_sums);
      }
    });
    if constexpr (kExtras) {
      LinkedPair at = linked_pair(head_, own_, own_, has_work_, false);
      at.column = static_cast<int>(column_);
      product_sums.finish(p_, at, kDuty, 0), score_sums.finish(p_, at, kDuty, team_.size - 1);
    }
    if (!kByRow && has_terms()) {
      const auto collect = [&](Real x) {
        x = team_.combine_slots(x, Plus());
        return column_ == 0 ? x : 0;
      };
      term_sums.hand_in(rule_, head_, collect);
      if (p_.queries_share_a_gradient()) {
        const Real total = collect(score_grad_total);
        if (column_ == 0 && has_work_) add_to_key_biases(rule_, head_, own_, total);
      }
    }
    for (Real& value : first_grad.values) value *= has(kUsesProduct) ? 1 : rule_.scale.as<Real>();
    write(kByRow ? p_.q_grad : p_.k_grad, 0, first_grad);
    if constexpr (!kByRow) write(p_.v_grad, 1, v_grad);
  }

  /// The place in the line of this slot's entry, when so many are left.
  __device__ int index_at(int left) const { return skipped_ + count_ - left + min(team_.slot(), left - 1); }
  __device__ static unsigned slots_with_entries(int left) { return (1U << min(max(left, 0), kSlots)) - 1; }

  /// Slots past the end of the line repeat an entry, with a score of -inf, until the warp's longest line has ended.
  template <class Body>
  __device__ void for_batches(const Body& body) const {
    const Heads &first = kByRow ? p_.k : p_.q, &second = kByRow ? p_.v : p_.out_grad;
    const T *first_rows = first.row<T>(head_) + column_in(first),
            *second_rows = second.row<T>(head_) + column_in(second);
    const T* own_row = (kByRow ? p_.q : p_.k).template row<T>(head_, own_);
    const Values own_first = unpacked(load(own_row, first.width));
    auto cursor = [&] {
      if constexpr (Work::kIsSelected)
        return selected_;
      else
        return RowCursor(split_.lists, line_);
    }();
    // Columns are read a batch ahead, so that the gathers never wait for them.
    int next_other = count_ > 0 ? cursor.column(index_at(count_)) : 0;
    for (int left = count_; __any_sync(kWholeWarp, left > 0); left -= kSlots) {
      Batch batch;
      batch.present = slots_with_entries(left);
      batch.has_entry = team_.slot() < left;
      batch.other = next_other;
      if (left > kSlots) next_other = cursor.column(index_at(left - kSlots));
#pragma unroll
      for (int i = 0; i < kSlots; ++i) {
        const int other = team_.from_slot(batch.other, i);
        batch.firsts[i] = gather(first_rows, first, other);
        batch.seconds[i] = gather(second_rows, second, other);
      }
      if constexpr (!kByRow) batch.record = record_of(batch.other);
      batch.query = kByRow ? own_ : batch.other;
      batch.key = kByRow ? batch.other : own_;
      batch.position =
          !has_terms() || !rule_.entry_bias.defined() || left <= 0 ? 0 : split_.lists.offsets[line_] + index_at(left);
      constexpr bool kTestsRanges = Work::kIsSelected && !kByRow;
      if (kTestsRanges || (has(kUsesMask) && rule_.mask.defined())) {
        if constexpr (kTestsRanges) batch.has_entry = batch.has_entry && selected_.is_seen_by(batch.other);
        if (!kTestsRanges || rule_.mask.defined())
          batch.has_entry = batch.has_entry && !rule_.hides(mask_start_, batch.query, batch.key);
        batch.present = team_.combine_slots(unsigned{batch.has_entry} << team_.slot(), Plus());
      }
      const EntryPair<T> pair{head_, rule_.distance(batch.query, batch.key), has_terms() ? bias_of(batch) : 0};
      const Real product = has(kUsesProduct) ? own_products(batch, own_first)
                                             : dots(own_first, own_row, batch.firsts, first, batch.other);
      batch.score = has_terms()
                        ? score_of(rule_, product, pair)
                        : Score<Real>{kExtras ? mul_add(product, rule_.factor.as<Real>(), Real{0}) : product, 0};
      batch.given = batch.score.value;
      if (has(kUsesScore)) batch.score.value = own_score(p_, linked(batch), batch.given);
      if (!batch.has_entry) batch.score.value = -kInfinity<Real>;
      body(batch, own_first);
    }
  }

  __device__ static bool has(LinkedUse use) { return kExtras && may_use(use); }
  __device__ static bool has_terms() { return has(kUsesTerms); }

  /// Whether this is the one thread that adds its entry to the tables' gradients.
  __device__ bool counts(const Batch& entry) const {
    return entry.has_entry && team_.leads_slot() && column_ < team_.size * kPack;
  }
  __device__ LinkedPair linked(const Batch& entry) const {
    return linked_pair(head_, entry.query, entry.key, entry.has_entry, counts(entry));
  }

  /// The whole team works on each entry of a product function in turn. It calls body(slot, pair, query and key).
  template <class Body>
  __device__ void for_products(const Batch& batch, const Values& own, const Body& body) const {
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      const int other = team_.from_slot(batch.other, i);
      const bool exists = (batch.present >> i & 1) != 0;
      LinkedPair at = linked_pair(head_, kByRow ? own_ : other, kByRow ? other : own_, exists, exists && column_ == 0);
      at.column = static_cast<int>(column_);
      const Values row = unpacked(batch.firsts[i]);
      double given[2 * kPack];
      for (int j = 0; j < kPack; ++j) given[j] = kByRow ? own[j] : row[j], given[kPack + j] = kByRow ? row[j] : own[j];
      body(i, at, given);
    }
  }

  __device__ Real own_products(const Batch& batch, const Values& own) const {
    Real product = 0;
    for_products(batch, own, [&](int slot, const LinkedPair& at, const double* given) {
      const auto found = static_cast<Real>(linked_value(kUsesProduct, words_of(p_), at, given));
      if (slot == team_.slot()) product = found;
    });
    return product;
  }

  __device__ void differentiate_products(Values& total, LinkedSums<kUsesProduct>& sums, const Batch& batch,
                                         const Values& own, Real gradient) const {
    for_products(batch, own, [&](int slot, const LinkedPair& at, const double* given) {
      double found[2 * kPack];
      sums.add(p_, at, kDuty, given, team_.from_slot(gradient, slot), found);
      for (int j = 0; j < kPack && at.exists; ++j) total[j] += static_cast<Real>(found[kByRow ? j : kPack + j]);
    });
  }

  __device__ uint4 load(const T* row, int64_t width) const {
    return column_ < width ? *reinterpret_cast<const uint4*>(row + column_) : uint4{};
  }

  /// A lane past the width reads the first column. Its products are left out, and its sums are never written.
  __device__ int64_t column_in(const Heads& array) const { return column_ < array.width ? column_ : 0; }
  __device__ static uint4 gather(const T* rows, const Heads& array, int row) {
    return *reinterpret_cast<const uint4*>(rows + int64_t{row} * static_cast<int>(array.row_stride));
  }

  /// Rows wait in registers as plain words: the compiler would give each 16-bit element a register of its own.
  __device__ static Values unpacked(uint4 words) {
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      const auto low = [](unsigned word) { return __uint_as_float(word << 16); };
      const auto high = [](unsigned word) { return __uint_as_float(word & 0xffff0000); };
      return {low(words.x), high(words.x), low(words.y), high(words.y),
              low(words.z), high(words.z), low(words.w), high(words.w)};
    } else {
      return reinterpret_cast<const Pack<T, kPack>&>(words).template as<Real>();
    }
  }

  __device__ static Real add_products(Real total, const Values& a, const Values& b) {
    for (int i = 0; i < kPack; ++i) total = fma(a[i], b[i], total);
    return total;
  }

  /// This lane's share of a dot product, over all the slices.
  __device__ Real part_of_dot(const T* a, const T* b, int64_t width) const {
    Real total = 0;
#pragma unroll 1
    for (int64_t at = team_.lane() * kPack; at < width; at += team_.size * kPack)
      total = add_products(total, load_pack<kPack>(a + at), load_pack<kPack>(b + at));
    return total;
  }

  /// The own row times that of this slot's entry. Every slice and pass sums in the same order, since a score of -1e9
  /// has its maximum subtracted.
  __device__ Real dots(const Values& own, const T* own_row, const Loaded& loaded, const Heads& others,
                       int other) const {
    Real parts[kSlots];
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      if constexpr (kSliced)
        parts[i] = part_of_dot(own_row, others.row<T>(head_, team_.from_slot(other, i)), others.width);
      else
        parts[i] = column_ < others.width ? add_products(0, own, unpacked(loaded[i])) : 0;
    }
    return team_.sum_for_slot(parts);
  }

  /// Adds each row times the weight in its slot.
  __device__ void add_rows(Values& total, Real weight, const Loaded& rows, unsigned present) const {
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      const Real factor = team_.from_slot(weight, i);
      const Values row = unpacked(rows[i]);
      if ((present >> i & 1) == 0) continue;
      for (int j = 0; j < kPack; ++j) total[j] = fma(factor, row[j], total[j]);
    }
  }

  __device__ Real exponential(Real below_top) const {
    if constexpr (kIsHalf<T>)
      return __expf(below_top * rule_.unit.narrow);
    else
      return exp(below_top * rule_.unit.as<Real>());
  }

  __device__ int64_t entry_bias_offset(const Batch& entry) const {
    return rule_.entry_bias.place(0, split_.lists.entry_number(entry.position));
  }

  __device__ Real bias_of(const Batch& entry) const {
    const auto read = [&](const PairTable& bias, int64_t at) {
      return bias.dtype == p_.dtype ? convert_element<Real>(static_cast<const T*>(bias.data)[at])
                                    : static_cast<const Real*>(bias.data)[at];
    };
    return (rule_.bias.defined() ? read(rule_.bias, bias_start_ + rule_.bias.place(entry.query, entry.key)) : 0) +
           (rule_.entry_bias.defined() ? read(rule_.entry_bias, entry_bias_start_ + entry_bias_offset(entry)) : 0) +
           (rule_.key_bias.defined() ? read(rule_.key_bias, key_bias_start_ + rule_.key_bias.place(0, entry.key)) : 0);
  }

  __device__ Real dropout_factor(const Batch& entry) const {
    const DropoutMask& mask = p_.dropout;
    if (!has(kUsesDropout) || !mask.drops_any()) return 1;
    return mask.keeps(mask.row_key(first_query_ + entry.query), entry.key) ? static_cast<Real>(mask.scale) : 0;
  }

  __device__ Statistics<Real>& statistics(int64_t query) const {
    return static_cast<Statistics<Real>*>(p_.statistics)[first_query_ + query];
  }

  __device__ RowRecord<Real>& record_of(int64_t query) const {
    return static_cast<RowRecord<Real>*>(
        split_.records)[split_.side_by_side ? query * p_.head_count + head_.flat : first_query_ + query];
  }

  __device__ void write(const Heads& result, int which, const Values& values) const {
    if (column_ >= result.width || !has_work_) return;
    if constexpr (Work::kIsSelected && !kByRow) {
      Real* sums = result.row<Real>(head_, own_) + column_;
      if (selected_.is_whole) return store_pack(sums, values);
      for (int i = 0; i < kPack; ++i) atomicAdd(sums + i, values[i]);
    } else if (piece_ >= 0)
      store_pack(static_cast<Real*>(split_.partials[which]) + piece_ * result.width + column_, values);
    else
      store_pack(result.row<T>(head_, own_) + column_, values);
  }

  const AttentionProblem& p_;
  const ScoreRule& rule_;
  const Work& split_;
  typename Work::Line selected_;
  const Slots<kSlots, true> team_;
  Head head_;
  int64_t column_, line_ = 0, own_, first_query_;
  int64_t piece_;  // Its place among the partial results; -1 for a whole line.
  int64_t bias_start_ = 0, entry_bias_start_ = 0, key_bias_start_ = 0, mask_start_ = 0;
  int skipped_, count_;
  bool has_work_;
};

/// How many blocks must fit a multiprocessor: as many as leave the kernel the registers that it needs.
constexpr int least_blocks(Pass pass, Variant variant, int slots) {
  const bool is_light = pass == Pass::forward || variant == Variant::plain;
  if (slots == kNarrowSlots) return is_light ? 6 : 5;
  if (slots == kBusySlots) return is_light ? 5 : 4;
  return is_light && pass != Pass::columns ? 4 : 3;
}

template <class T, Pass kPass, Variant kVariant, int kSlots, class Work = Split>
__global__ void __launch_bounds__(Lanes::kBlock, kIsLinked ? 0 : least_blocks(kPass, kVariant, kSlots))
    lines_kernel(const __grid_constant__ AttentionProblem problem, const __grid_constant__ Work split) {
  // The teams of a warp keep in step, so those past the last task run too.
  split.team.for_tasks(round_up(split.tasks(), kWarp), [&](int64_t task) {
    Team<T, kPass, kVariant, kSlots, Work>(problem, split, min(task, split.tasks() - 1), task < split.tasks()).run();
  });
}

inline int slots_for(const Route& route, const Lanes& team) {
  return !route.narrow_rows ? kInFlight : route.plain_rows || team.size < kBusySlots ? kNarrowSlots : kBusySlots;
}

/// A linked kernel has no launch bounds, since a product function needs more registers than a score function.
inline LinkOptions link_options(const AttentionProblem& p, Pass pass, const Lanes& team) {
  const int blocks =
      least_blocks(pass, Variant::general, slots_for(p.route, team)) - (p.rule.product_function != nullptr ? 1 : 0);
  return {std::min(65536 / (blocks * Lanes::kBlock) / 8 * 8, 255), team.size};
}

inline bool are_heads_side_by_side(const AttentionProblem& p) { return p.k.head_stride < p.k.row_stride; }

/// The heads of one line keep in step, and share its list. But heads that share no lines of the cache go together only
/// while their keys and values stay in it. Wide float32 waits on its gathers alone, which fewer heads make quicker.
inline int64_t heads_together(const AttentionProblem& p, int64_t heads) {
  constexpr int64_t kCachedBytes = 16 << 20, kMostLayers = 65535;
  const int64_t head_bytes = p.k.rows * (p.k.width + p.v.width) * element_size(p.dtype);
  const bool wants_few = p.dtype == DType::f32 && !p.route.narrow_rows && head_bytes <= kCachedBytes;
  const int64_t key_heads = std::max<int64_t>(kCachedBytes / (wants_few ? 8 : 1) / head_bytes, 1);
  int64_t together =
      are_heads_side_by_side(p) && !wants_few ? heads : std::min(heads, key_heads * (p.q.heads / p.k.heads));
  while (heads % together != 0) --together;
  return heads / together <= kMostLayers ? together : heads;
}

/// For so many lines of each of these heads.
inline Split split_of(const AttentionProblem& p, int64_t lines, int64_t first_head, int64_t heads, void* records) {
  const int64_t packs = std::max(p.q.width, p.v.width) * element_size(p.dtype) / 16;
  const Lanes team(std::max<int64_t>(packs, p.route.narrow_rows ? kNarrowSlots : kInFlight));
  Split split{{}, lines, first_head, heads_together(p, heads), team, static_cast<int>(ceil_div(packs, team.size))};
  split.records = records, split.side_by_side = are_heads_side_by_side(p);
  return split;
}

}  // namespace lacuna::detail::cuda
