// Interprets a user's function one step at a time, over blocks of pairs that stay in the first cache.

#include "lacuna/sparse/attention/cpu/function_runner.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <vector>

#include "lacuna/sparse/attention/cpu/scattered_sums.h"
#include "lacuna/tensor/cpu/map.h"

#define HWY_TARGET_INCLUDE "lacuna/sparse/attention/cpu/function_runner.cc"
#include "lacuna/tensor/cpu/foreach_target.h"
// These must follow the header above.
#include "lacuna/ops/cpu/combine.h"
#include "lacuna/sparse/products/cpu/gathered_rows.h"
#include "lacuna/tensor/cpu/move.h"

HWY_BEFORE_NAMESPACE();
namespace lacuna::detail::HWY_NAMESPACE {
namespace {

using namespace cpu;
using Kind = PairStep::Kind;

constexpr int kPairsInBlock = 512;
constexpr std::size_t kLinesFetchedByStep = 24;

/// A step's values for a block.
struct Variable {
  std::vector<int64_t> memory;
  void* own = nullptr;
  const void* values = nullptr;
  AnyBlockFunction formula = nullptr;
  /// What depends on the head alone (0) is found once, and what also depends on the columns (1) once for each list.
  int level = 0;
  uint64_t stamp = 0;
};

class Interpreter final : public FunctionRunner {
 public:
  Interpreter(const AttentionProblem& problem, const BoundProgram& bound, const Head& head, Layout layout, Duty duty)
      : p_(problem),
        bound_(bound),
        program_(bound.program),
        head_(head),
        layout_(layout),
        duty_(duty),
        height_(std::min(layout.most_rows, kPairsInBlock / layout.most_columns)),
        pitch_(problem.q.width),
        variables_(program_.steps.size()) {
    sums_.reserve(program_.reads.size());
    for (std::size_t i = 0; i < program_.reads.size(); ++i) sums_.emplace_back(program_.reads[i], bound.tables[i].bins);
  }

  void take_columns(const int32_t* columns, int count) override { columns_ = columns, width_ = count, ++stamps_[1]; }

  void fetch_meanwhile(std::span<const void* const> lines) override { wanted_ = lines; }

  void find_scores(Rows rows, const void* given, void* scores) override {
    for_blocks(rows, given, true, [&](int64_t done) { copy_out(program_.value, scores, done); });
  }

  void differentiate_scores(Rows rows, const void* given, void* gradients) override {
    for_blocks(rows, given, rows.count > height_, [&](int64_t done) {
      upstream_ = at(gradients, done);
      add_to_tables();
      copy_out(program_.input_gradients[0], gradients, done);
    });
  }

  void find_products(int64_t row, const void* own, const void* const* others, void* products) override {
    rows_ = {row}, given_ = own, others_ = others, ++stamps_[2];
    copy_out(program_.value, products, 0);
  }

  void differentiate_products(const void* gradients) override { upstream_ = gradients, add_to_tables(); }

  const void* product_gradient(int which) override {
    if (program_.input_gradients[which] != kNoStep) return values_of(program_.input_gradients[which]);
    zeros_.resize(layout_.most_columns * pitch_);
    return zeros_.data();
  }

 private:
  template <class Pointer>
  Pointer at(Pointer array, int64_t row) const {
    using Bytes = std::conditional_t<std::is_same_v<Pointer, void*>, std::byte*, const std::byte*>;
    return static_cast<Bytes>(array) + row * width_ * element_size(p_.dtype);
  }

  template <class Body>
  void for_blocks(Rows rows, const void* given, bool are_new, const Body& body) {
    for (int64_t done = 0; done < rows.count; done += height_) {
      rows_ = {rows.first + done, std::min(height_, rows.count - done), rows.present ? rows.present + done : nullptr};
      given_ = at(given, done), stamps_[2] += are_new ? 1 : 0;
      body(done);
    }
  }

  void copy_out(int step, void* array, int64_t row) {
    with_real_type(p_.dtype, [&]<class T>() HWY_ATTR {
      T *to = static_cast<T*>(at(array, row)), zero = 0;
      const T* from = step == kNoStep ? &zero : values<T>(step);
      if (from != to) move(to, from, step == kNoStep ? 0 : 1, rows_.count * width_);
    });
  }

  template <class T>
  const T* values(int step) {
    return static_cast<const T*>(values_of(step));
  }

  HWY_INLINE const void* values_of(int number) {
    const Variable& variable = variables_[number];
    return variable.stamp == stamps_[variable.level] ? variable.values : find_values(number);
  }

  HWY_NOINLINE const void* find_values(int number) {
    const PairStep& step = program_.steps[number];
    if (step.kind == Kind::upstream) return upstream_;
    if (step.kind == Kind::input && !step.has_channels) return given_;
    Variable& variable = variables_[number];
    if (variable.own == nullptr) prepare(variable, step);
    const std::size_t now = std::min(wanted_.size(), kLinesFetchedByStep);
    for (const void* line : wanted_.first(now)) __builtin_prefetch(line, 0, 2);
    wanted_ = wanted_.subspan(now);
    const int level = variable.level;
    variable.stamp = stamps_[level], variable.values = variable.own;
    const int64_t rows = level == 2 ? rows_.count : height_, width = level == 0 ? layout_.most_columns : width_;
    switch (step.held) {
      case DType::f32: compute<float>(step, variable, rows, width); break;
      case DType::f64: compute<double>(step, variable, rows, width); break;
      default: compute<int64_t>(step, variable, rows, width);
    }
    return variable.values;
  }

  HWY_NOINLINE void prepare(Variable& variable, const PairStep& step) const {
    constexpr int64_t kLine = 64;
    variable.level = (layout_.rows_are_keys ? step.by_key : step.by_query) ? 2 : step.by_query || step.by_key ? 1 : 0;
    const int64_t count = height_ * layout_.most_columns * (step.has_channels ? pitch_ : 1) + kBlockPadding;
    variable.memory.resize(ceil_div(count * element_size(step.held) + kLine, sizeof(int64_t)));
    variable.own = std::bit_cast<void*>(round_up(std::bit_cast<int64_t>(variable.memory.data()), kLine));
    if (step.kind == Kind::apply) variable.formula = formula_block(step.formula, step.held);
  }

  template <class T>
  HWY_INLINE void compute(const PairStep& step, Variable& variable, int64_t rows, int64_t width) {
    T* out = static_cast<T*>(variable.own);
    const int64_t pairs = rows * width, count = pairs * (step.has_channels ? pitch_ : 1);
    const auto input = [&](int i) { return values<T>(step.inputs[step.inputs[i] == kNoStep ? 0 : i]); };
    switch (step.kind) {
      case Kind::number: return fill(out, convert<T>(step.number), count);
      case Kind::coordinate: {
        if (step.which < kQueryAxis)
          return fill(out, static_cast<T>(step.which == kHeadAxis ? head_.query : head_.batch), count);
        const int64_t offset = step.by_query ? program_.query_offset : 0;
        return fill_side(out, step.by_key, rows, [&](int64_t index) { return static_cast<T>(index + offset); });
      }
      case Kind::input: {
        const auto load = [](const void* row, int64_t at)
                              HWY_ATTR { return hn::LoadU(Tag<T>(), static_cast<const T*>(row) + at); };
        if ((step.which == 1) == layout_.rows_are_keys)
          return fill_channels(out, pairs, [=, own = given_](int64_t, int64_t at) HWY_ATTR { return load(own, at); });
        return fill_channels(out, pairs,
                             [=, rows = others_](int64_t i, int64_t at) HWY_ATTR { return load(rows[i], at); });
      }
      case Kind::read: return read(step.which, out, rows, width);
      case Kind::check: return check(out, input(0), static_cast<T>(step.number));
      case Kind::apply:
        return reinterpret_cast<BlockFunction<T>>(variable.formula)(out, input(0), input(1), input(2), count);
      case Kind::convert:
        return with_compute_type(program_.steps[step.inputs[0]].held, [&]<class From>() HWY_ATTR {
          round_to(step.dtype, out, values<From>(step.inputs[0]), count);
        });
      case Kind::spread:
        return fill_channels(out, pairs, [from = input(0)](int64_t i, int64_t) HWY_ATTR { return splat(from[i]); });
      default: return reduce_channels(step.how, out, input(0), pairs);
    }
  }

  template <class T, class VectorAt>
  HWY_INLINE void fill_channels(T* out, int64_t pairs, VectorAt vector_at) const {
    // Rows have few vectors, so the long loop goes inside.
    for (int64_t at = 0, pitch = pitch_; at < pitch; at += kLanes<T>) {
      for (int64_t i = 0; i < pairs; ++i) hn::Store(vector_at(i, at), Tag<T>(), out + i * pitch + at);
    }
  }

  template <class T>
  void reduce_channels(Combine how, T* out, const T* from, int64_t pairs) const {
    const int64_t pitch = pitch_, channels = program_.channels;
    if (how != Combine::sum) {
      for (int64_t i = 0; i < pairs; ++i) out[i] = reduce_run<T>(how, from + i * pitch, channels);
      return;
    }
    for (int64_t first = 0; first < pairs; first += kLanes<T>) {
      Vec<T> sums[kLanes<T>];
      HWY_UNROLL(16)
      for (Vec<T>& sum : sums) sum = hn::Zero(Tag<T>());
      for_spans<T>(channels, [&](auto span) HWY_ATTR {
        HWY_UNROLL(16)
        for (int i = 0; i < kLanes<T>; ++i) sums[i] += span.load(from + (first + i) * pitch);
      });
      hn::Store(summed_pairwise<kLanes<T>>(sums), Tag<T>(), out + first);
    }
  }

  template <class T>
  HWY_INLINE static void fill(T* out, T value, int64_t count) {
    move(out, &value, 0, count);
  }

  template <class T, class ValueAt>
  HWY_INLINE void fill_side(T* out, bool by_key, int64_t rows, const ValueAt& value_at) const {
    if (by_key == layout_.rows_are_keys) {
      for (int64_t row = 0; row < rows; ++row)
        fill(out + row * width_, value_at(token_at(by_key, rows_.first + row)), width_);
      return;
    }
    for (int64_t i = 0; i < width_; ++i) out[i] = value_at(token_at(by_key, columns_[i]));
    for (int64_t row = 1; row < rows; ++row) move(out + row * width_, out, 1, width_);
  }

  /// An empty slot has no pairs, so any token will do for it.
  int64_t token_at(bool of_key, int64_t slot) const {
    return std::max<int64_t>((of_key ? p_.keys : p_.queries).token(slot), 0);
  }

  int64_t start_of(const PairRead& read) const {
    return read.first + head_.batch * read.batch_stride + head_.query * read.head_stride;
  }

  /// The query or the key of a block's pair.
  int64_t index_of(Side side, int64_t pair) const {
    return (side == Side::key) == layout_.rows_are_keys ? rows_.first + pair / width_
                                                        : columns_[pair < width_ ? pair : pair % width_];
  }

  /// Calls body(the read's positions), in the type that holds them.
  template <class Body>
  HWY_INLINE void with_positions(const PairRead& read, const Body& body) {
    program_.steps[read.position].held == DType::f32 ? body(values<float>(read.position))
                                                     : body(values<int64_t>(read.position));
  }

  template <class T>
  void read(int which, T* out, int64_t rows, int64_t width) {
    const PairRead& read = program_.reads[which];
    const T* data = static_cast<const T*>(bound_.tables[which].data) + start_of(read);
    const int64_t pairs = rows * width;
    const auto take_channels = [&](int64_t i, int64_t at)
                                   HWY_ATTR { move(out + i * pitch_, data + at, 1, program_.channels); };
    if (read.side == Side::pair) {
      return with_positions(read, [&]<class Position>(const Position* positions) HWY_ATTR {
        int64_t i = 0;
        if constexpr (std::is_same_v<T, float> && std::is_same_v<Position, float>) {
          for (const Tag<float> tag; !read.has_channels && i + kLanes<T> <= pairs; i += kLanes<T>) {
            const auto at = hn::ConvertTo(hn::RebindToSigned<Tag<float>>(), hn::LoadU(tag, positions + i));
            const bool is_one = hn::AllTrue(tag, hn::LoadU(tag, positions + i) == splat(positions[i]));
            hn::StoreU(is_one ? splat(data[hn::GetLane(at)]) : hn::GatherIndex(tag, data, at), tag, out + i);
          }
        }
        for (; i < pairs; ++i) {
          const auto at = static_cast<int64_t>(positions[i]);
          read.has_channels ? take_channels(i, at) : void(out[i] = data[at]);
        }
      });
    }
    if (read.has_channels) {
      for (int64_t i = 0; i < pairs; ++i)
        take_channels(i, read.side == Side::head ? 0 : index_of(read.side, i) * read.stride);
    } else if (read.side == Side::head) {
      fill(out, *data, pairs);
    } else {
      fill_side(out, read.side == Side::key, rows, [&](int64_t index) { return data[index * read.stride]; });
    }
  }

  /// Calls body(span, the place of its row, which of its pairs exist) over the block.
  template <class T, class Body>
  HWY_INLINE void for_vectors(const Body& body) const {
    for (int64_t row = 0; row < rows_.count; ++row) {
      const uint64_t word = rows_.present == nullptr ? ~uint64_t{0} : rows_.present[row];
      for_spans<T>(width_, [&](auto span) HWY_ATTR {
        const uint64_t bits = word >> span.begin;
        body(span, row * width_,
             hn::And(hn::FirstN(Tag<T>(), span.count),
                     hn::LoadMaskBits(Tag<T>(), reinterpret_cast<const uint8_t*>(&bits))));
      });
    }
  }

  template <class T>
  void check(T* out, const T* indices, T size) const {
    for_vectors<T>([&](auto span, int64_t row, auto exists) HWY_ATTR {
      const Vec<T> index = span.load(indices + row);
      const auto is_bad = hn::Or(index < splat<T>(0), index >= splat(size));
      span.store(out + row, hn::IfThenZeroElse(is_bad, index));
      const auto lane = hn::FindFirstTrue(Tag<T>(), hn::And(is_bad, exists));
      if (lane >= 0 && std::atomic_ref(bound_.bad_size).exchange(static_cast<int64_t>(size)) == 0)
        bound_.bad_index = static_cast<int64_t>(indices[row + span.begin + lane]);
    });
  }

  void add_to_tables() {
    for (int which = 0; which < std::ssize(program_.reads); ++which) {
      const PairRead& read = program_.reads[which];
      if (!read.is_learned() || (duty_ & duty_for(read.side)) == 0) continue;
      with_real_type(read.held, [&]<class T>() HWY_ATTR {
        const T* terms = values<T>(read.gradient);
        read.has_channels ? add_channels(which, terms) : add_numbers(which, without_hidden(terms));
      });
    }
  }

  /// They may be NaN.
  template <class T>
  const T* without_hidden(const T* terms) {
    if (rows_.present == nullptr) return terms;
    T* kept = reinterpret_cast<T*>(scratch_.data());
    for_vectors<T>([&](auto span, int64_t row, auto exists)
                       HWY_ATTR { span.store(kept + row, hn::IfThenElseZero(exists, span.load(terms + row))); });
    return kept;
  }

  /// The kernels give no two threads the same query or the same key of a head at once.
  template <class T>
  T* sums_of(int which, int64_t pair) {
    const PairRead& read = program_.reads[which];
    const SlotOrder& order = read.side == Side::key ? p_.keys : p_.queries;
    const int64_t token = order.token(index_of(read.side, pair));
    if (token < 0) return reinterpret_cast<T*>(&unwanted_);
    const int64_t row = head_.flat * (order.tokens != nullptr  ? order.token_count
                                      : read.side == Side::key ? p_.k.rows
                                                               : p_.q.rows) +
                        token;
    return static_cast<T*>(bound_.tables[which].sums) + row * (read.has_channels ? program_.channels : 1);
  }

  template <class T>
  void add_numbers(int which, const T* terms) {
    const PairRead& read = program_.reads[which];
    const int64_t pairs = rows_.count * width_;
    if (read.side == Side::head) return sums_[which].add(start_of(read), reduce_run<T>(Combine::sum, terms, pairs));
    if (read.side == Side::pair) {
      return with_positions(read, [&]<class Position>(const Position* positions) HWY_ATTR {
        constexpr int64_t kRun = 16;
        for (int64_t begin = 0; begin < pairs; begin += kRun) {
          const int64_t count = std::min(kRun, pairs - begin);
          const Position* run = positions + begin;
          const bool is_one = run[0] == run[count - 1] && reduce_run<Position>(Combine::min, run, count) ==
                                                              reduce_run<Position>(Combine::max, run, count);
          if (is_one) sums_[which].add(static_cast<int64_t>(*run), reduce_run<T>(Combine::sum, terms + begin, count));
          for (int64_t i = 0; !is_one && i < count; ++i)
            sums_[which].add(static_cast<int64_t>(run[i]), terms[begin + i]);
        }
      });
    }
    if ((read.side == Side::key) == layout_.rows_are_keys) {
      for (int64_t first = 0; first < pairs; first += width_)
        *sums_of<T>(which, first) += reduce_run<T>(Combine::sum, terms + first, width_);
      return;
    }
    std::array<T, 64> totals{};
    combine_rows(Combine::sum, totals.data(), terms, rows_.count, width_);
    for (int64_t i = 0; i < width_; ++i) *sums_of<T>(which, i) += totals[i];
  }

  /// Only a product has channels, and all its pairs exist.
  template <class T>
  void add_channels(int which, const T* terms) {
    const PairRead& read = program_.reads[which];
    const int64_t channels = program_.channels;
    if (read.side == Side::head) {
      combine_rows(Combine::sum, sums_[which].run_at<T>(start_of(read), channels, pitch_), terms, width_, pitch_);
    } else if (read.side == Side::pair) {
      with_positions(read, [&](const auto* positions) {
        for (int64_t i = 0; i < width_ * channels; ++i)
          sums_[which].add(static_cast<int64_t>(positions[i / channels]) + i % channels,
                           terms[i / channels * pitch_ + i % channels]);
      });
    } else {
      for (int64_t i = 0; i < width_; ++i)
        combine_rows(Combine::sum, sums_of<T>(which, i), terms + i * pitch_, 1, channels);
    }
  }

  const AttentionProblem& p_;
  const BoundProgram& bound_;
  const PairProgram& program_;
  const Head head_;
  const Layout layout_;
  const Duty duty_;
  const int64_t height_, pitch_;
  std::vector<Variable> variables_;
  std::vector<ScatteredSums> sums_;
  std::vector<double> zeros_;
  double unwanted_ = 0;
  std::array<double, kPairsInBlock> scratch_;
  std::array<uint64_t, 3> stamps_{1, 1, 1};

  std::span<const void* const> wanted_;

  // The block in hand.
  const int32_t* columns_ = nullptr;
  int64_t width_ = 0;
  Rows rows_{};
  const void *given_ = nullptr, *upstream_ = nullptr;
  const void* const* others_ = nullptr;
};

std::unique_ptr<FunctionRunner> make_interpreter(const AttentionProblem& problem, const BoundProgram& function,
                                                 const Head& head, FunctionRunner::Layout layout, Duty duty) {
  return std::make_unique<Interpreter>(problem, function, head, layout, duty);
}

}  // namespace
}  // namespace lacuna::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lacuna::detail {

std::unique_ptr<FunctionRunner> FunctionRunner::make(const AttentionProblem& problem, const BoundProgram* function,
                                                     const Head& head, Layout layout, Duty duty) {
  return function == nullptr ? nullptr : LACUNA_BEST(make_interpreter)(problem, *function, head, layout, duty);
}

}  // namespace lacuna::detail
#endif
