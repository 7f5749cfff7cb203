// Attention entry by entry, for scattered patterns and for what the tile kernels do not take. It is bound by gathers.
// A team of lanes takes one line of one head, each lane holding 16 bytes of a vector. Backward goes along the rows
// for q's gradient and then along the columns for the others, so only bias gradients need atomics.

#include "lacuna/sparse/attention/problem.h"
#include "lacuna/sparse/products/cuda/lanes.cuh"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/settings.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

enum class Pass { forward, rows, columns };

/// Each does all that the one before does, more slowly.
enum class Variant { plain, with_extras, sliced };

/// How one launch shares out its work.
struct Split {
  RowLists lists;
  int64_t lines;  ///< Of one matrix.
  int64_t first_head, heads;
  Lanes team;
  /// A vector wider than a warp holds is written in slices, each by a team that works out the scores for itself.
  int slices;
  /// [pieces, heads, partial_width]: what the pieces of long lines leave for merge_kernel.
  void* partials;
  int64_t partial_width;
  void* deltas;

  __host__ __device__ int64_t tasks() const { return (lists.piece_count + lines) * heads * slices; }
};

template <class T, Pass kPass, Variant kVariant>
class Team {
 public:
  using Real = Compute<T>;
  static constexpr int kPack = kPerLane<T>;
  using Values = Pack<Real, kPack>;
  static constexpr bool kByRow = kPass != Pass::columns, kExtras = kVariant != Variant::plain,
                        kSliced = kVariant == Variant::sliced;

  /// Pieces come first, since they are the longest tasks. Neighbouring teams take the heads of one line.
  __device__ Team(const AttentionProblem& problem, const Split& split, int64_t task)
      : p_(problem), split_(split), team_(split.team) {
    const RowLists& lists = split.lists;
    column_ = ((kSliced ? take_digit(task, split.slices) * team_.size : 0) + team_.lane()) * kPack;
    const int64_t own_head = take_digit(task, split.heads);
    head_ = problem.head(split.first_head + own_head);
    const int64_t first_line = problem.pattern_matrix(head_.flat) * split.lines;
    const bool is_piece = task < lists.piece_count;
    line_ = is_piece ? lists.pieces[task].row : first_line + task - lists.piece_count;
    own_ = line_ - first_line;
    skipped_ = is_piece ? static_cast<int>(lists.pieces[task].skipped) : 0;
    const int64_t length = lists.length(line_);
    count_ = static_cast<int>(min(length - skipped_, lists.piece_length));
    has_work_ = is_piece ? own_ >= 0 && own_ < split.lines : length <= lists.piece_length;
    if (is_piece) partial_ = static_cast<Real*>(split.partials) + (task * split.heads + own_head) * split.partial_width;
    first_query_ = head_.flat * problem.q.rows;
    if (!kExtras) return;
    if (problem.bias.data != nullptr) bias_start_ = problem.bias.start(head_);
    if (problem.key_bias.data != nullptr) key_bias_start_ = problem.key_bias.start(head_);
    if (problem.entry_bias.data != nullptr) entry_bias_start_ = problem.entry_bias.start(head_);
  }

  __device__ void run() {
    if (!has_work_) return;
    if constexpr (kPass == Pass::forward)
      forward();
    else
      backward();
  }

 private:
  using Loaded = uint4[kInFlight];

  /// Up to kInFlight entries: this lane's part of their rows, and the scalars of the one in its slot.
  struct Batch {
    Loaded firsts, seconds;  // Of k and v, or of q and out_grad.
    int count;
    bool has_entry;
    int other;
    int64_t query, key, position;
    Real score;
  };

  __device__ void forward() {
    Values out{};
    Real top = -kInfinity<Real>, total = 0;
    for_batches([&](const Batch& batch) {
      const Real previous = top;
      top = fmax(top, team_.combine_slots(batch.score, Larger()));
      const Real shift = top == -kInfinity<Real> ? 0 : top, kept = exponential(previous - shift);
      const Real weight = exponential(batch.score - shift);
      total = total * kept + weight;
      for (Real& value : out.values) value *= kept;
      add_rows(out, weight * dropout_factor(batch), batch.seconds, batch.count);
    });
    total = team_.combine_slots(total, Plus());
    if (partial_ != nullptr) {
      if (column_ == 0) store_pack(partial_ + p_.v.width, Pack<Real, 2>{top, total});
    } else {
      const Real inverse = total == 0 ? 0 : 1 / total;
      for (Real& value : out.values) value *= inverse;
      if (column_ == 0) store_pack(statistics(own_), Pack<Real, 2>{top == -kInfinity<Real> ? 0 : top, inverse});
    }
    write(p_.out, 0, out);
  }

  __device__ void backward() {
    const T* own_row = (kByRow ? p_.out_grad : p_.v).template row<T>(head_, own_);
    const Values own_second = unpacked(load(own_row, p_.v.width));
    Real* deltas = static_cast<Real*>(split_.deltas) + first_query_;
    Real own_delta = 0;
    if constexpr (kByRow) {
      own_delta = team_.combine(part_of_dot(own_row, p_.out.row<T>(head_, own_), p_.v.width), Plus());
      if (column_ == 0 && skipped_ == 0) deltas[own_] = own_delta;
    }
    Values first_grad{}, v_grad{};
    Real score_grad_total = 0;
    Real* const bias_grad = kExtras && p_.bias.row_stride != 0 ? p_.bias.grad_of<Real>(head_) : nullptr;
    Real* const entry_grad = kExtras ? p_.entry_bias.grad_of<Real>(head_) : nullptr;
    for_batches([&](const Batch& batch) {
      const Pack<Real, 2> saved = load_raw<2>(statistics(batch.query));
      const Real delta = kByRow ? own_delta : deltas[batch.query];
      const Real slope = dots(own_second, own_row, batch.seconds, kByRow ? p_.v : p_.out_grad, batch.other);
      const Real probability = exponential(batch.score - saved[0]) * saved[1], factor = dropout_factor(batch);
      const Real score_grad = probability * (factor * slope - delta);
      add_rows(first_grad, score_grad, batch.firsts, batch.count);
      if constexpr (!kByRow) {
        add_rows(v_grad, probability * factor, batch.seconds, batch.count);
        if (!batch.has_entry || !team_.leads_slot() || column_ >= team_.size * kPack) return;
        score_grad_total += score_grad;
        if (bias_grad != nullptr) atomicAdd(bias_grad + bias_offset(batch), score_grad);
        if (entry_grad != nullptr) atomicAdd(entry_grad + entry_bias_offset(batch), score_grad);
      }
    });
    if (!kByRow && kExtras && p_.queries_share_a_gradient()) {
      const Real total = team_.combine_slots(score_grad_total, Plus());
      if (column_ == 0 && p_.bias.is_learned_by_key()) atomicAdd(p_.bias.grad_of<Real>(head_) + own_, total);
      if (column_ == 0 && p_.key_bias.is_learned_by_key()) atomicAdd(p_.key_bias.grad_of<Real>(head_) + own_, total);
    }
    for (Real& value : first_grad.values) value *= static_cast<Real>(p_.scale);
    write(kByRow ? p_.q_grad : p_.k_grad, 0, first_grad);
    if constexpr (!kByRow) write(p_.v_grad, p_.q.width, v_grad);
  }

  /// Slots past the end of the line repeat its last entry, with a score of -inf.
  template <class Body>
  __device__ void for_batches(const Body& body) const {
    const Heads &first = kByRow ? p_.k : p_.q, &second = kByRow ? p_.v : p_.out_grad;
    const T *first_rows = first.row<T>(head_), *second_rows = second.row<T>(head_);
    const T* own_row = (kByRow ? p_.q : p_.k).template row<T>(head_, own_);
    const Values own_first = unpacked(load(own_row, first.width));
    RowCursor cursor(split_.lists, line_);
    // Columns are read a batch ahead, so that the gathers never wait for them.
    const auto index_at = [&](int left) { return skipped_ + count_ - left + min(team_.slot(), left - 1); };
    int next_other = count_ > 0 ? cursor.column(index_at(count_)) : 0;
    for (int left = count_; left > 0; left -= kInFlight) {
      Batch batch;
      batch.count = min(left, kInFlight);
      batch.has_entry = team_.slot() < left;
      batch.other = next_other;
      if (left > kInFlight) next_other = cursor.column(index_at(left - kInFlight));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int other = team_.from_slot(batch.other, i);
        batch.firsts[i] = load(first_rows + other * first.row_stride, first.width);
        batch.seconds[i] = load(second_rows + other * second.row_stride, second.width);
      }
      batch.query = kByRow ? own_ : batch.other;
      batch.key = kByRow ? batch.other : own_;
      batch.position = !kExtras || p_.entry_bias.data == nullptr ? 0 : split_.lists.offsets[line_] + index_at(left);
      const Real bias = kExtras ? bias_of(batch) : 0,
                 product = dots(own_first, own_row, batch.firsts, first, batch.other);
      batch.score = batch.has_entry ? fma(product, static_cast<Real>(p_.scale), bias) : -kInfinity<Real>;
      body(batch);
    }
  }

  __device__ uint4 load(const T* row, int64_t width) const {
    return column_ < width ? *reinterpret_cast<const uint4*>(row + column_) : uint4{};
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
    Real parts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if constexpr (kSliced)
        parts[i] = part_of_dot(own_row, others.row<T>(head_, team_.from_slot(other, i)), others.width);
      else
        parts[i] = add_products(0, own, unpacked(loaded[i]));
    }
    return team_.sum_for_slot(parts);
  }

  /// Adds each row times the weight in its slot.
  __device__ void add_rows(Values& total, Real weight, const Loaded& rows, int count) const {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Real factor = team_.from_slot(weight, i);
      const Values row = unpacked(rows[i]);
      if (i >= count) continue;
      for (int j = 0; j < kPack; ++j) total[j] = fma(factor, row[j], total[j]);
    }
  }

  __device__ static Real exponential(Real x) {
    if constexpr (kIsHalf<T>)
      return __expf(x);
    else
      return exp(x);
  }

  __device__ int64_t bias_offset(const Batch& entry) const {
    return entry.query * p_.bias.row_stride + entry.key * p_.bias.column_stride;
  }
  __device__ int64_t entry_bias_offset(const Batch& entry) const {
    return split_.lists.entry_number(entry.position) * p_.entry_bias.column_stride;
  }

  __device__ Real bias_of(const Batch& entry) const {
    const auto read = [&](const Bias& bias, int64_t at) {
      return bias.dtype == p_.dtype ? convert_element<Real>(static_cast<const T*>(bias.data)[at])
                                    : static_cast<const Real*>(bias.data)[at];
    };
    return (p_.bias.data == nullptr ? 0 : read(p_.bias, bias_start_ + bias_offset(entry))) +
           (p_.entry_bias.data == nullptr ? 0 : read(p_.entry_bias, entry_bias_start_ + entry_bias_offset(entry))) +
           (p_.key_bias.data == nullptr ? 0
                                        : read(p_.key_bias, key_bias_start_ + entry.key * p_.key_bias.column_stride));
  }

  __device__ Real dropout_factor(const Batch& entry) const {
    const DropoutMask& mask = p_.dropout;
    if (!kExtras || !mask.drops_any()) return 1;
    return mask.keeps(mask.row_key(first_query_ + entry.query), entry.key) ? static_cast<Real>(mask.scale) : 0;
  }

  __device__ Real* statistics(int64_t query) const {
    return static_cast<Real*>(p_.statistics) + 2 * (first_query_ + query);
  }

  __device__ void write(const Heads& result, int64_t partial_offset, const Values& values) const {
    if (column_ >= result.width) return;
    if (partial_ != nullptr)
      store_pack(partial_ + partial_offset + column_, values);
    else
      store_pack(result.row<T>(head_, own_) + column_, values);
  }

  const AttentionProblem& p_;
  const Split& split_;
  const Lanes team_;
  Head head_;
  int64_t column_, line_, own_, first_query_, bias_start_ = 0, entry_bias_start_ = 0, key_bias_start_ = 0;
  int skipped_, count_;

  bool has_work_;
  Real* partial_ = nullptr;
};

template <class T, Pass kPass, Variant kVariant>
__global__ void __launch_bounds__(Lanes::kBlock, kPass == Pass::forward || kVariant == Variant::plain ? 4 : 3)
    lines_kernel(const __grid_constant__ AttentionProblem problem, const __grid_constant__ Split split) {
  split.team.for_tasks(split.tasks(), [&](int64_t task) { Team<T, kPass, kVariant>(problem, split, task).run(); });
}

/// Adds up the pieces of each long line, in order. A thread takes one element.
template <class T, class Real = Compute<T>>
__global__ void merge_kernel(const __grid_constant__ AttentionProblem p, const __grid_constant__ Split split, Pass pass,
                             int64_t width) {
  for (int64_t task = thread_index(); task < split.lists.piece_count * split.heads * width; task += thread_count()) {
    int64_t piece = task;
    const int64_t column = take_digit(piece, width), own_head = take_digit(piece, split.heads);
    const Head head = p.head(split.first_head + own_head);
    const auto [line, skipped] = split.lists.pieces[piece];
    const int64_t own = line - p.pattern_matrix(head.flat) * split.lines;
    if (skipped != 0 || own < 0 || own >= split.lines) continue;

    const int64_t stride = split.heads * split.partial_width;
    const Real* first = static_cast<const Real*>(split.partials) + piece * stride + own_head * split.partial_width;
    const Real* end = first + ceil_div(split.lists.length(line), split.lists.piece_length) * stride;
    Real value = 0;
    if (pass != Pass::forward) {
      for (const Real* partial = first; partial < end; partial += stride) value += partial[column];
      const Heads& result = pass == Pass::rows ? p.q_grad : column < p.q.width ? p.k_grad : p.v_grad;
      result.row<T>(head, own)[column < p.q.width ? column : column - p.q.width] = convert_element<T>(value);
      continue;
    }
    Real shift = -kInfinity<Real>, total = 0;
    for (const Real* partial = first; partial < end; partial += stride) shift = fmax(shift, partial[width]);
    if (shift == -kInfinity<Real>) shift = 0;
    for (const Real* partial = first; partial < end; partial += stride) {
      const Real share = exp(partial[width] - shift);
      value += share * partial[column];
      total += share * partial[width + 1];
    }
    const Real inverse = total == 0 ? 0 : 1 / total;
    p.out.row<T>(head, own)[column] = convert_element<T>(value * inverse);
    if (column == 0)
      store_pack(static_cast<Real*>(p.statistics) + 2 * (head.flat * p.q.rows + own), Pack<Real, 2>{shift, inverse});
  }
}

TensorOptions scratch_options(const AttentionProblem& problem) {
  return {compute_dtype(problem.dtype), Device::cuda(current_device())};
}

template <Pass kPass>
void run_pass(const AttentionProblem& p, const RowLists& lists, void* deltas, int64_t first_head, int64_t heads) {
  constexpr int64_t kRoomForStatistics = 4;  // Two numbers, and two more to keep the next piece aligned.
  const int64_t packs = std::max(p.q.width, p.v.width) * element_size(p.dtype) / 16;
  const Lanes team(std::max<int64_t>(packs, kInFlight));
  const int64_t width = kPass == Pass::forward ? p.v.width : kPass == Pass::rows ? p.q.width : p.q.width + p.v.width;
  const Tensor partials = empty({lists.piece_count, heads, width + kRoomForStatistics}, scratch_options(p));
  const Split split{lists, kPass == Pass::columns ? p.k.rows : p.q.rows, first_head,          heads,
                    team,  static_cast<int>(ceil_div(packs, team.size)), partials.data_ptr(), partials.size(2),
                    deltas};
  with_float_type(p.dtype, [&]<class T>() {
    launch(split.slices > 1 ? lines_kernel<T, kPass, Variant::sliced>
           : p.has_extras() ? lines_kernel<T, kPass, Variant::with_extras>
                            : lines_kernel<T, kPass, Variant::plain>,
           team.grid(split.tasks()), p, split);
    if (lists.piece_count > 0)
      launch(merge_kernel<T>, Grid::of_threads(lists.piece_count * heads * width), p, split, kPass, width);
  });
}

void row_forward(const AttentionProblem& problem, const RowLists& rows) {
  run_pass<Pass::forward>(problem, rows, nullptr, 0, problem.head_count);
}

void row_backward(const AttentionProblem& problem, const RowLists& rows, const RowLists& columns) {
  const Tensor deltas = empty({problem.head_count, problem.q.rows}, scratch_options(problem));
  run_pass<Pass::rows>(problem, rows, deltas.data_ptr(), 0, problem.head_count);
  // To be repeatable, each element of a bias gradient must have one writer at a time.
  RowLists lists = columns;
  if (is_deterministic() && problem.queries_share_a_gradient()) {
    lists.piece_length = INT64_MAX;
    lists.piece_count = 0;
  }
  const int64_t together = std::min(problem.heads_at_once, problem.head_count);
  for (int64_t head = 0; head < problem.head_count; head += together)
    run_pass<Pass::columns>(problem, lists, deltas.data_ptr(), head, std::min(together, problem.head_count - head));
}

}  // namespace

const RowAttentionKernels RowAttentionKernels::cuda{row_forward, row_backward};

}  // namespace lacuna::detail
