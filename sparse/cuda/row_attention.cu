// Attention entry by entry, for scattered patterns and for what the tile kernels do not take. It is bound by gathers.
// A team of lanes takes one line of one head, each lane holding 8 elements of a vector. Backward goes along the rows
// for q's gradient and then along the columns for the others, so only bias gradients need atomics.

#include <bit>

#include "lacuna/sparse/detail/attention_kernels.h"
#include "lacuna/tensor/cuda/launch.cuh"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/settings.h"

namespace lacuna::detail {
namespace {

using namespace cuda;

constexpr int kPerLane = 8;
constexpr int kBlock = 128;

enum class Pass { forward, rows, columns };

/// How one launch shares out its work.
struct Split {
  RowLists lists;
  int64_t lines;  ///< Of one matrix.
  int64_t first_head, heads;
  int lanes;
  /// A vector wider than a warp holds is written in slices, each by a team that works out the scores for itself.
  int slices;
  /// [pieces, heads, partial_width]: what the pieces of long lines leave for merge_kernel.
  void* partials;
  int64_t partial_width;
  void* deltas;

  __host__ __device__ int64_t tasks() const { return (lists.piece_count + lines) * heads * slices; }
};

template <class T, Pass kPass>
class Team {
 public:
  using Real = Compute<T>;
  using Values = Pack<Real, kPerLane>;
  static constexpr bool kByRow = kPass != Pass::columns;
  static constexpr int kInFlight = 8 / sizeof(T);

  /// Pieces come first, since they are the longest tasks. Neighbouring teams take the heads of one line.
  __device__ Team(const AttentionProblem& problem, const Split& split, int64_t task) : p_(problem), split_(split) {
    const RowLists& lists = split.lists;
    column_ = (take_digit(task, split.slices) * split.lanes + (threadIdx.x & (split.lanes - 1))) * kPerLane;
    const int64_t own_head = take_digit(task, split.heads);
    head_ = problem.head(split.first_head + own_head);
    const int64_t first_line = problem.pattern_matrix(head_.flat) * split.lines;
    const bool is_piece = task < lists.piece_count;
    line_ = is_piece ? lists.pieces[task].row : first_line + task - lists.piece_count;
    own_ = line_ - first_line;
    skipped_ = is_piece ? lists.pieces[task].skipped : 0;
    const int64_t length = lists.length(line_);
    count_ = static_cast<int>(min(length - skipped_, lists.piece_length));
    has_work_ = is_piece ? own_ >= 0 && own_ < split.lines : length <= lists.piece_length;
    if (is_piece) partial_ = static_cast<Real*>(split.partials) + (task * split.heads + own_head) * split.partial_width;
    first_query_ = head_.flat * problem.q.rows;
    if (problem.bias.data != nullptr) bias_start_ = problem.bias.start(head_);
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
  struct Entry {
    int64_t query, key, position;
    Real score;
    const T* second_row;
    Values first, second;  // This lane's part of k and v, or of q and out_grad.
  };

  __device__ void forward() {
    Values out{};
    Real top = -kInfinity<Real>, total = 0;
    for_entries([&](const Entry& entry) {
      const Real previous = top;
      top = fmax(top, entry.score);
      const Real shift = top == -kInfinity<Real> ? 0 : top, kept = exponential(previous - shift);
      const Real weight = exponential(entry.score - shift), dropped = weight * dropout_factor(entry);
      total = total * kept + weight;
      for (int i = 0; i < kPerLane; ++i) out[i] = out[i] * kept + dropped * entry.second[i];
    });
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
    const Values own_second = load(own_row, p_.v.width).template as<Real>();
    Real* deltas = static_cast<Real*>(split_.deltas) + first_query_;
    Real own_delta = 0;
    if constexpr (kByRow) {
      const T* out = p_.out.row<T>(head_, own_);
      own_delta = dot(own_second, load(out, p_.v.width).template as<Real>(), own_row, out, p_.v.width);
      if (column_ == 0 && skipped_ == 0) deltas[own_] = own_delta;
    }
    Values first_grad{}, v_grad{};
    for_entries([&](const Entry& entry) {
      const Pack<Real, 2> saved = load_raw<2>(statistics(entry.query));
      const Real probability = exponential(entry.score - saved[0]) * saved[1], factor = dropout_factor(entry);
      const Real slope = dot(own_second, entry.second, own_row, entry.second_row, p_.v.width);
      const Real score_grad = probability * (factor * slope - (kByRow ? own_delta : deltas[entry.query]));
      for (int i = 0; i < kPerLane; ++i) first_grad[i] += score_grad * entry.first[i];
      if constexpr (!kByRow) {
        for (int i = 0; i < kPerLane; ++i) v_grad[i] += probability * factor * entry.second[i];
        if (column_ != 0) return;
        if (p_.bias.grad != nullptr) atomicAdd(static_cast<Real*>(p_.bias.grad) + bias_offset(entry), score_grad);
        if (p_.entry_bias.grad != nullptr)
          atomicAdd(static_cast<Real*>(p_.entry_bias.grad) + entry_bias_offset(entry), score_grad);
      }
    });
    for (Real& value : first_grad.values) value *= static_cast<Real>(p_.scale);
    write(kByRow ? p_.q_grad : p_.k_grad, 0, first_grad);
    if constexpr (!kByRow) write(p_.v_grad, p_.q.width, v_grad);
  }

  /// Starts the loads of several entries before it uses any.
  template <class Body>
  __device__ void for_entries(const Body& body) const {
    const Heads &first = kByRow ? p_.k : p_.q, &second = kByRow ? p_.v : p_.out_grad;
    const T *first_rows = first.row<T>(head_), *second_rows = second.row<T>(head_);
    const T* own_row = (kByRow ? p_.q : p_.k).template row<T>(head_, own_);
    const Values own_first = load(own_row, first.width).template as<Real>();
    const int64_t start = split_.lists.offsets[line_] + skipped_;
    RowCursor cursor(split_.lists, line_, skipped_);
    for (int64_t done = 0; done < count_; done += kInFlight) {
      int others[kInFlight];
      Pack<T, kPerLane> firsts[kInFlight], seconds[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) others[i] = done + i < count_ ? cursor.next() : others[0];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        firsts[i] = load(first_rows + others[i] * first.row_stride, first.width);
        seconds[i] = load(second_rows + others[i] * second.row_stride, second.width);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (done + i >= count_) break;
        Entry entry{kByRow ? own_ : others[i],
                    kByRow ? others[i] : own_,
                    start + done + i,
                    0,
                    second_rows + others[i] * second.row_stride,
                    firsts[i].template as<Real>(),
                    seconds[i].template as<Real>()};
        const Real product =
            dot(own_first, entry.first, own_row, first_rows + others[i] * first.row_stride, first.width);
        entry.score = fma(product, static_cast<Real>(p_.scale), bias_of(entry));
        body(entry);
      }
    }
  }

  __device__ Pack<T, kPerLane> load(const T* row, int64_t width) const {
    return column_ < width ? load_raw<kPerLane>(row + column_) : Pack<T, kPerLane>{};
  }

  /// Every slice and pass sums in the same order, since a score of -1e9 has its maximum subtracted.
  __device__ Real dot(const Values& a, const Values& b, const T* a_row, const T* b_row, int64_t width) const {
    Real total = 0;
    if (split_.slices == 1) {
      for (int i = 0; i < kPerLane; ++i) total = fma(a[i], b[i], total);
    } else {
#pragma unroll 1
      for (int64_t at = threadIdx.x % kWarp; at < width; at += kWarp)
        total = fma(convert_element<Real>(a_row[at]), convert_element<Real>(b_row[at]), total);
    }
    const unsigned lanes = (kWholeWarp >> (kWarp - split_.lanes)) << (threadIdx.x % kWarp & ~(split_.lanes - 1));
    return across_lanes(total, Plus(), split_.lanes, lanes);
  }

  __device__ static Real exponential(Real x) {
    if constexpr (kIsHalf<T>)
      return __expf(x);
    else
      return exp(x);
  }

  __device__ int64_t bias_offset(const Entry& entry) const {
    return bias_start_ + entry.query * p_.bias.row_stride + entry.key * p_.bias.column_stride;
  }
  __device__ int64_t entry_bias_offset(const Entry& entry) const {
    return entry_bias_start_ + split_.lists.entry_number(entry.position) * p_.entry_bias.column_stride;
  }

  __device__ Real bias_of(const Entry& entry) const {
    const auto read = [&](const Bias& bias, int64_t at) {
      return bias.dtype == p_.dtype ? convert_element<Real>(static_cast<const T*>(bias.data)[at])
                                    : static_cast<const Real*>(bias.data)[at];
    };
    return (p_.bias.data == nullptr ? 0 : read(p_.bias, bias_offset(entry))) +
           (p_.entry_bias.data == nullptr ? 0 : read(p_.entry_bias, entry_bias_offset(entry)));
  }

  __device__ Real dropout_factor(const Entry& entry) const {
    const DropoutMask& mask = p_.dropout;
    if (!mask.drops_any()) return 1;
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
  Head head_;
  int64_t column_, line_, own_, skipped_, first_query_, bias_start_ = 0, entry_bias_start_ = 0;
  int count_;
  bool has_work_;
  Real* partial_ = nullptr;
};

template <class T, Pass kPass>
__global__ void __launch_bounds__(kBlock)
    lines_kernel(const __grid_constant__ AttentionProblem problem, const __grid_constant__ Split split) {
  const int shift = __ffs(split.lanes) - 1;
  for (int64_t task = thread_index() >> shift; task < split.tasks(); task += thread_count() >> shift)
    Team<T, kPass>(problem, split, task).run();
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
  const int64_t packs = std::max(p.q.width, p.v.width) / kPerLane;
  const auto lanes = static_cast<int>(std::bit_ceil(static_cast<std::uint64_t>(std::min<int64_t>(packs, kWarp))));
  const int64_t width = kPass == Pass::forward ? p.v.width : kPass == Pass::rows ? p.q.width : p.q.width + p.v.width;
  const Tensor partials = empty({lists.piece_count, heads, width + kPerLane}, scratch_options(p));
  const Split split{lists, kPass == Pass::columns ? p.k.rows : p.q.rows, first_head,          heads,
                    lanes, static_cast<int>(ceil_div(packs, lanes)),     partials.data_ptr(), partials.size(2),
                    deltas};
  with_float_type(p.dtype, [&]<class T>() {
    launch(lines_kernel<T, kPass>, Grid(ceil_div(split.tasks() * lanes, kBlock), kBlock), p, split);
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
  if (is_deterministic() && problem.bias.grad != nullptr && problem.bias.row_stride == 0) {
    lists.piece_length = INT64_MAX;
    lists.piece_count = 0;
  }
  const int64_t together = is_deterministic() && problem.heads_share_a_gradient() ? 1 : problem.head_count;
  for (int64_t head = 0; head < problem.head_count; head += together)
    run_pass<Pass::columns>(problem, lists, deltas.data_ptr(), head, together);
}

}  // namespace

const RowAttentionKernels RowAttentionKernels::cuda{row_forward, row_backward};

}  // namespace lacuna::detail
