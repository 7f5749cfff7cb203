// Runs a fused kernel one instruction at a time, over blocks that are small enough to stay in the first cache.

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "lacuna/ops/fuse/cpu/pieces.h"
#include "lacuna/tensor/cpu/map.h"
#include "lacuna/tensor/cpu/parallel.h"

#define HWY_TARGET_INCLUDE "lacuna/ops/fuse/cpu/interpreter.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// Highway's headers come after the one above.
#include "lacuna/ops/cpu/combine.h"
#include "lacuna/tensor/cpu/move.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

using namespace cpu;
using namespace fusion;
using Kind = Instruction::Kind;

constexpr int64_t kBlock = 1024;
/// An accumulate writes one row for so many.
constexpr int64_t kAccumulatedRows = 64;

/// A block is a chunk of one row, or several whole rows. A task is one chunk of the rows of one part.
struct Blocks {
  explicit Blocks(const Kernel& kernel)
      : width(kernel.has(Kind::reduce) ? kernel.columns : std::min(kernel.columns, kBlock)),
        height(std::clamp<int64_t>(kBlock / width, 1, kernel.inner)),
        share(std::max(height, kernel.has(Kind::accumulate) ? kAccumulatedRows : 1)),
        split{ceil_div(kernel.inner, share), ceil_div(kernel.columns, width)} {}

  int64_t width, height, share;
  Split split;
};

/// What is worked out once for an instruction.
struct Step {
  bool is_needed = false;
  bool is_constant = false;
  int buffer = kNone;
  int store = kNone;  ///< A store of its result, into whose memory it may compute at once.
  AnyBlockFunction formula = nullptr;
};

/// A buffer is used again once its last reader has run, so that few are in the cache. Returns how many there are.
int plan(const Kernel& kernel, std::vector<Step>& steps) {
  int count = 0;
  std::vector<int> free;
  for (int i = static_cast<int>(steps.size()) - 1; i >= 0; --i) {
    const Instruction& instruction = kernel.body[i];
    Step& step = steps[i];
    step.is_needed = step.is_needed || instruction.kind == Kind::store || instruction.kind == Kind::accumulate;
    if (!step.is_needed) continue;
    if (instruction.kind == Kind::apply) step.formula = formula_block(instruction.formula, instruction.dtype);
    for (const int input : instruction.inputs) {
      if (input == kNone) continue;
      const Instruction& source = kernel.body[input];
      if (instruction.kind == Kind::store && source.dtype == instruction.dtype) steps[input].store = i;
      if (std::exchange(steps[input].is_needed, true)) continue;
      steps[input].is_constant =
          kernel.body[source.kind == Kind::spread ? source.inputs[0] : input].kind == Kind::number;
      if (steps[input].is_constant || free.empty()) free.push_back(count++);
      steps[input].buffer = free.back();
      free.pop_back();
    }
    if (step.buffer != kNone && !step.is_constant) free.push_back(step.buffer);
  }
  return count;
}

/// One thread's buffers, and the block that is in them.
class Interpreter {
 public:
  Interpreter(const Kernel& kernel, const Blocks& blocks, const std::vector<Step>& steps, int64_t* buffers,
              int64_t buffer_size, void** values)
      : kernel_(kernel), blocks_(blocks), steps_(steps), buffers_(buffers), size_(buffer_size), values_(values) {}

  void run(int64_t first_task, int64_t last_task) {
    rows_ = blocks_.height, length_ = blocks_.width;
    run_block(true);
    const auto [parts, chunks] = blocks_.split;
    const int row_rank = static_cast<int>(kernel_.sizes.size()) - 1;
    for (task_ = first_task; task_ < last_task; ++task_) {
      const int64_t part = task_ / chunks % parts, base = task_ / chunks / parts * kernel_.inner;
      const int64_t begin = base + part * blocks_.share, end = std::min(begin + blocks_.share, base + kernel_.inner);
      point_[row_rank] = task_ % chunks * blocks_.width;
      length_ = std::min(blocks_.width, kernel_.columns - point_[row_rank]);
      for (int64_t row = begin; row < end; row += rows_) {
        int64_t rest = row;
        for (int dim = row_rank - 1; dim >= 0; rest /= kernel_.sizes[dim--]) point_[dim] = rest % kernel_.sizes[dim];
        rows_ = row_rank == 0 ? 1 : std::min({blocks_.height, end - row, kernel_.sizes[-2] - point_[row_rank - 1]});
        is_first_ = row == begin;
        run_block(false);
      }
    }
  }

 private:
  void run_block(bool constants) {
    for (int i = 0; i < std::ssize(steps_); ++i) {
      if (!steps_[i].is_needed || steps_[i].is_constant != constants) continue;
      const Instruction& instruction = kernel_.body[i];
      const bool converts = instruction.kind == Kind::convert || instruction.kind == Kind::store;
      // A lambda for with_compute_type would take as long as a cheap formula.
      switch (held_as(kernel_.body[converts ? instruction.inputs[0] : i].dtype)) {
        case DType::f32: execute<float>(instruction, steps_[i], values_[i]); break;
        case DType::f64: execute<double>(instruction, steps_[i], values_[i]); break;
        default: execute<int64_t>(instruction, steps_[i], values_[i]);
      }
    }
  }

  /// T is the type that holds the result, or the input of a conversion.
  template <class T>
  void execute(const Instruction& instruction, const Step& step, void*& result) {
    const int64_t length = length_of(instruction), count = rows_ * length;
    if (step.buffer != kNone) result = buffers_ + step.buffer * size_;
    T* out = static_cast<T*>(result);
    const auto input = [&](int i) {
      return static_cast<const T*>(values_[instruction.inputs[instruction.inputs[i] == kNone ? 0 : i]]);
    };
    switch (instruction.kind) {
      case Kind::number:
        std::memcpy(out, &instruction.bits, sizeof(T));
        std::fill_n(out, count, T{out[0]});
        return;
      case Kind::inside:
        return by_rows(instruction, &instruction, out,
                       [one = T{1}](T* to, int64_t /*at*/, int64_t n) { move(to, &one, 0, n); });
      case Kind::load:
        if (T* own = direct<T>(instruction)) return void(result = own);
        [[fallthrough]];
      case Kind::look_up: return load(instruction, out);
      case Kind::apply:
        if (T* own = step.store == kNone ? nullptr : direct<T>(kernel_.body[step.store])) result = out = own;
        return reinterpret_cast<BlockFunction<T>>(step.formula)(out, input(0), input(1), input(2), count);
      case Kind::convert: return round_to(instruction.dtype, result, input(0), count);
      case Kind::spread:
        for (int64_t row = 0; row < rows_; ++row) move(out + row * length, input(0) + row, 0, length);
        return;
      case Kind::reduce:
        for (int64_t row = 0; row < rows_; ++row)
          out[row] = reduce_run<T>(instruction.how, input(0) + row * length_, length_);
        return;
      case Kind::store: return store(instruction, input(0));
      case Kind::accumulate: return accumulate(instruction, input(0));
    }
  }

  int64_t length_of(const Instruction& instruction) const { return instruction.per_row ? 1 : length_; }

  /// Of the block's first element.
  int64_t position(const Affine& at) const {
    return std::inner_product(at.strides.begin(), at.strides.end(), point_.begin(), at.offset);
  }
  int64_t row_stride(const Affine& at) const { return rows_ == 1 ? 0 : at.strides[-2]; }

  /// A load may then read past the end of the block.
  bool has_next_row(const Affine& at) const {
    const auto rank = std::ssize(at.strides);
    return rank > 1 && at.strides[-2] >= kBlockPadding && point_[rank - 2] + rows_ < kernel_.sizes[-2];
  }

  /// The array's own memory, if the block can use it as it is.
  template <class T>
  T* direct(const Instruction& array) const {
    const bool is_usable =
        array.dtype == dtype_of<T>() && array.mask == kNone && array.at.strides[-1] == 1 &&
        (rows_ == 1 || array.at.strides[-2] == length_) &&
        (rows_ * length_ % kBlockPadding == 0 || (array.kind == Kind::load && has_next_row(array.at)));
    return is_usable ? static_cast<T*>(array.data) + position(array.at) : nullptr;
  }

  /// The columns of a row that lie in an `inside` and in its masks, from the first to before the second.
  std::pair<int64_t, int64_t> columns_in(const Instruction& window, int64_t row, int64_t length) const {
    const auto [begin, end] = window.mask == kNone ? std::pair<int64_t, int64_t>(0, length)
                                                   : columns_in(kernel_.body[window.mask], row, length);
    const int64_t first = position(window.at) + row * row_stride(window.at), stride = window.at.strides[-1];
    const auto below = [&](int64_t bound) {
      return first >= bound ? 0 : stride == 0 ? length : ceil_div(bound - first, stride);
    };
    return {std::max(begin, below(0)), std::min(end, below(window.size))};
  }

  /// Calls fill(to, position, count) on the stretch of each row that lies in the window, if any, and zeroes the rest.
  template <class T, class Fill>
  void by_rows(const Instruction& array, const Instruction* window, T* out, const Fill& fill) const {
    const int64_t length = length_of(array), first = position(array.at);
    const int64_t stride = array.at.strides[-1], between_rows = row_stride(array.at);
    if (window == nullptr && between_rows == length * stride) return fill(out, first, rows_ * length);
    if (window != nullptr) std::fill_n(out, rows_ * length, 0);
    const bool rows_differ = window != nullptr && (window->mask != kNone || row_stride(window->at) != 0);
    int64_t begin = 0, end = length;
    for (int64_t row = 0; row < rows_; ++row) {
      if (window != nullptr && (row == 0 || rows_differ)) std::tie(begin, end) = columns_in(*window, row, length);
      if (begin < end) fill(out + row * length + begin, first + row * between_rows + begin * stride, end - begin);
    }
  }

  /// Asks for the same stretch of the next block, which then arrives while this one is being worked on.
  template <class Element>
  void prefetch_next(const Instruction& array, const Element* from, int64_t count) const {
    if (array.at.strides[-1] != 1) return;
    from += blocks_.split.chunks > 1 ? blocks_.width : array.at.strides.size() > 1 ? rows_ * array.at.strides[-2] : 0;
    for (int64_t at = 0; at < count; at += 64 / sizeof(Element)) __builtin_prefetch(from + at, 0, 2);
    asm volatile("");  // GCC takes a function that only prefetches for one with no effect.
  }

  template <class T>
  void load(const Instruction& array, T* out) const {
    const int64_t stride = array.at.strides[-1];
    with_element_type(array.dtype, [&]<class Element>() {
      const auto* data = static_cast<const Element*>(array.data);
      by_rows(array, array.mask == kNone ? nullptr : &kernel_.body[array.mask], out,
              [&](T* to, int64_t at, int64_t count) {
                if (array.kind == Kind::load)
                  return move(to, data + at, stride, count), prefetch_next(array, data + at, count);
                const int64_t* index = static_cast<const int64_t*>(values_[array.inputs[0]]) + (to - out);
                for (int64_t i = 0; i < count; ++i) {
                  // The trace has checked the index, but it may since have been changed through data().
                  const int64_t slice = std::clamp<int64_t>(index[i], 0, array.size - 1);
                  to[i] = convert_element<T>(data[at + i * stride + slice * array.step]);
                }
              });
    });
  }

  template <class T>
  void store(const Instruction& array, const T* from) const {
    if (from == direct<T>(array) || (array.per_row && task_ % blocks_.split.chunks != 0)) return;
    const int64_t length = length_of(array), between_rows = row_stride(array.at);
    with_element_type(array.dtype, [&]<class Element>() {
      Element* to = static_cast<Element*>(array.data) + position(array.at);
      if (between_rows == length || rows_ == 1)
        return move(to, from, 1, rows_ * length), prefetch_next(array, to, rows_ * length);
      for (int64_t row = 0; row < rows_; ++row) move(to + row * between_rows, from + row * length, 1, length);
    });
  }

  template <class T>
  void accumulate(const Instruction& array, const T* terms) const {
    const int64_t chunks = blocks_.split.chunks, length = length_of(array);
    T* sums = static_cast<T*>(array.data) +
              (array.per_row ? task_ : task_ / chunks * kernel_.columns + task_ % chunks * blocks_.width);
    if (is_first_) std::fill_n(sums, length, identity_of<T>(array.how));
    if (array.per_row) return void(*sums = combine(array.how, *sums, reduce_run<T>(array.how, terms, rows_ * length_)));
    combine_rows(array.how, sums, terms, rows_, length);
  }

  const Kernel& kernel_;
  const Blocks& blocks_;
  const std::vector<Step>& steps_;
  int64_t* buffers_;
  int64_t size_;
  void** values_;
  int64_t task_ = 0, rows_ = 0, length_ = 0;
  std::array<int64_t, kMaxRank> point_{};  ///< Of the block's first element.
  bool is_first_ = false;                  ///< Among the blocks of its task.
};

void interpret_piece(const Kernel& kernel) {
  const Blocks blocks(kernel);
  std::vector<Step> steps(kernel.body.size());
  const int64_t buffers = plan(kernel, steps);
  const int64_t buffer_size = round_up(blocks.height * blocks.width, kBlockPadding) + kBlockPadding;
  const int64_t tasks = kernel.outer * blocks.split.parts * blocks.split.chunks;
  const int64_t cost = std::min(blocks.share, kernel.inner) * blocks.width * std::ssize(steps) / 4;
  const int threads = threads_for(tasks, cost);
  const Buffer memory({threads, buffers, buffer_size}, DType::i64, Device::cpu());
  // The gaps keep the threads' values out of each other's cache lines.
  const std::size_t pitch = steps.size() + 16;
  std::vector<void*> values(threads * pitch);
  parallel_ranges(tasks, cost, [&](int64_t begin, int64_t end, int thread) {
    Interpreter(kernel, blocks, steps, elements<int64_t>(memory) + thread * buffers * buffer_size, buffer_size,
                &values[thread * pitch])
        .run(begin, end);
  });
}

void interpret(const Kernel& kernel) {
  const std::vector<Kernel> pieces = cut_at_joins(kernel);
  if (pieces.empty()) interpret_piece(kernel);
  for (const Kernel& piece : pieces) interpret_piece(piece);
}

Split split_of(const Kernel& kernel) { return Blocks(kernel).split; }

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

constinit const fusion::FusedKernels fusion::FusedKernels::cpu{LACUNA_BEST_TARGET(split_of),
                                                               LACUNA_BEST_TARGET(interpret)};

}  // namespace lacuna::detail
#endif
