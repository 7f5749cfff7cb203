#include "lacuna/sparse/attention/function/builder.h"

#include <algorithm>
#include <cmath>

#include "lacuna/tensor/detail/check.h"

namespace lacuna::detail {
namespace {

using Kind = PairStep::Kind;

struct Range {
  bool is_within(double bound) const { return -bound <= low && high <= bound; }
  bool holds(const Range& other) const { return low <= other.low && other.high <= high; }

  double low = -kInfinity<double>, high = kInfinity<double>;
};

/// Float32 holds every whole number up to this.
constexpr double kLargestExact = 0x1p24;

Range range_of(const PairStep& step) { return {step.low, step.high}; }

Range range_of(DType dtype) {
  return dtype == DType::boolean ? Range{0, 1}
         : dtype == DType::u8    ? Range{0, UINT8_MAX}
         : dtype == DType::i32   ? Range{INT32_MIN, INT32_MAX}
                                 : Range();
}

bool is_test(Formula formula) { return formula >= Formula::equal && formula <= Formula::either; }

/// Of a formula on whole numbers. It is infinite wherever they might wrap round.
Range range_of(Formula formula, Range a, Range b, Range c) {
  constexpr double kSafe = 0x1p31;
  const bool is_safe = a.is_within(kSafe) && b.is_within(kSafe);
  switch (formula) {
    case Formula::add: return is_safe ? Range{a.low + b.low, a.high + b.high} : Range();
    case Formula::subtract: return is_safe ? Range{a.low - b.high, a.high - b.low} : Range();
    case Formula::multiply: {
      const auto [low, high] = std::minmax({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
      return is_safe && Range{low, high}.is_within(0x1p53) ? Range{low, high} : Range();
    }
    case Formula::abs: return a.is_within(kSafe) ? Range{0, std::max(-a.low, a.high)} : Range();
    case Formula::sign: return {-1, 1};
    case Formula::relu: return {0, std::max(a.high, 0.0)};
    case Formula::maximum: return {std::max(a.low, b.low), std::max(a.high, b.high)};
    case Formula::minimum: return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case Formula::clamp: return {std::min(b.low, c.low), std::max(b.high, c.high)};
    case Formula::remainder: return b.low > 0 ? Range{0, b.high - 1} : Range();
    case Formula::where: return {std::min(b.low, c.low), std::max(b.high, c.high)};
    default: return {};
  }
}

PairStep within(Range range, PairStep step) {
  step.low = range.low, step.high = range.high;
  return step;
}

DType holder_of(Range whole_numbers) { return whole_numbers.is_within(kLargestExact) ? DType::f32 : DType::i64; }

}  // namespace

int ProgramBuilder::emit(PairStep step) {
  for (const int input : step.inputs) {
    if (input == kNoStep) continue;
    const PairStep& source = program.steps[input];
    step.by_query |= source.by_query, step.by_key |= source.by_key;
    step.has_channels |= source.has_channels && step.kind != Kind::reduce && step.kind != Kind::read;
  }
  const auto position = static_cast<int>(std::ranges::find(program.steps, step) - program.steps.begin());
  if (position == std::ssize(program.steps)) program.steps.push_back(step);
  return position;
}

int ProgramBuilder::number(double x, DType dtype) {
  if (is_floating_point(dtype)) return emit({.kind = Kind::number, .held = compute_dtype(dtype), .number = x});
  return emit(within({x, x}, {.kind = Kind::number, .held = holder_of({x, x}), .number = x}));
}

int ProgramBuilder::coordinate(Axis axis, int64_t first, int64_t count) {
  const Range range{static_cast<double>(first), static_cast<double>(first + std::max<int64_t>(count, 1) - 1)};
  return emit(within(range, {.kind = Kind::coordinate,
                             .held = holder_of(range),
                             .which = axis,
                             .by_query = axis == kQueryAxis,
                             .by_key = axis == kKeyAxis}));
}

int ProgramBuilder::read(int which, DType dtype) {
  PairRead& table = program.reads[which];
  table.held = is_floating_point(dtype) ? compute_dtype(dtype) : holder_of(range_of(dtype));
  return emit(within(range_of(dtype), {.kind = Kind::read,
                                       .held = table.held,
                                       .inputs = {table.position, kNoStep, kNoStep},
                                       .which = which,
                                       .has_channels = table.has_channels,
                                       .by_query = table.side == Side::query,
                                       .by_key = table.side == Side::key}));
}

int ProgramBuilder::check(int index, int64_t size) {
  const Range range{0, static_cast<double>(size - 1)};
  if (range.holds(range_of((*this)[index]))) return index;
  if (holder_of(range) == DType::i64) index = held_in(index, DType::i64);
  return emit(within(range, {.kind = Kind::check,
                             .held = (*this)[index].held,
                             .inputs = {index, kNoStep, kNoStep},
                             .number = static_cast<double>(size),
                             .by_query = true,
                             .by_key = true}));
}

int ProgramBuilder::apply(Formula formula, DType in, std::vector<int> inputs) {
  PairStep step{.kind = Kind::apply, .held = compute_dtype(in), .formula = formula};
  Range range = is_test(formula) ? Range{0, 1} : Range();
  if (!is_floating_point(in)) {
    if (formula == Formula::negate) return apply(Formula::subtract, in, {number(0, in), inputs[0]});
    if (formula == Formula::floor_divide || formula == Formula::remainder) {
      if (const int quotient = floor_divide(inputs[0], inputs[1]); quotient != kNoStep) {
        if (formula == Formula::floor_divide) return quotient;
        const int rest = apply(Formula::subtract, in, {inputs[0], apply(Formula::multiply, in, {quotient, inputs[1]})});
        return emit(within({0, (*this)[inputs[1]].high - 1}, (*this)[rest]));
      }
    }
    std::array<Range, 3> given{Range{0, 0}, Range{0, 0}, Range{0, 0}};
    std::ranges::transform(inputs, given.begin(), [&](int input) { return range_of((*this)[input]); });
    if (!is_test(formula)) range = range_of(formula, given[0], given[1], given[2]);
    const auto is_small = [](const Range& x) { return holder_of(x) == DType::f32; };
    if (formula != Formula::remainder && is_small(range) && std::ranges::all_of(given, is_small))
      step.held = DType::f32;
  }
  const bool has_channels = std::ranges::any_of(inputs, [&](int input) { return (*this)[input].has_channels; });
  std::ranges::transform(inputs, step.inputs.begin(),
                         [&](int input) { return fitted(input, step.held, has_channels); });
  return emit(within(range, step));
}

/// By a number, in float32, or else kNoStep. Half a unit keeps each quotient further from a whole number than rounding
/// can move it.
int ProgramBuilder::floor_divide(int a, int b) {
  const PairStep dividend = (*this)[a], divisor = (*this)[b];
  if (divisor.kind != Kind::number || divisor.number < 1 || divisor.number > 0x1p21 ||
      !range_of(dividend).is_within(0x1p21))
    return kNoStep;
  const int middle = apply(Formula::add, DType::f32, {a, number(0.5, DType::f32)}),
            quotient = apply(Formula::multiply, DType::f32, {middle, number(1 / divisor.number, DType::f32)});
  return emit(within({std::floor(dividend.low / divisor.number), std::floor(dividend.high / divisor.number)},
                     (*this)[apply(Formula::floor, DType::f32, {quotient})]));
}

int ProgramBuilder::converted(int input, DType from, DType to) {
  const Range range = range_of(to), given = range_of((*this)[input]);
  if (is_floating_point(to) ? to == compute_dtype(to) : given.is_within(0x1p53) && range.holds(given))
    return is_floating_point(to) ? held_in(input, to) : input;
  if (to == DType::boolean) return apply(Formula::unequal, from, {input, number(0, from)});
  if (!is_floating_point(from)) input = held_in(input, DType::i64);
  if (to == DType::i64) return held_in(input, to);
  return emit(within(
      range, {.kind = Kind::convert, .held = compute_dtype(to), .inputs = {input, kNoStep, kNoStep}, .dtype = to}));
}

int ProgramBuilder::reduce(Combine how, int input, DType dtype) {
  const DType held = compute_dtype(dtype);
  return emit(
      {.kind = Kind::reduce, .held = held, .inputs = {fitted(input, held, true), kNoStep, kNoStep}, .how = how});
}

int ProgramBuilder::fitted(int input, DType held, bool has_channels) {
  input = held_in(input, held);
  if ((*this)[input].has_channels == has_channels) return input;
  if (!has_channels) return reduce(Combine::sum, input, held);  // There is one channel, which ops take for a number.
  return emit(within(range_of((*this)[input]),
                     {.kind = Kind::spread, .held = held, .inputs = {input, kNoStep, kNoStep}, .has_channels = true}));
}

int ProgramBuilder::held_in(int input, DType held) {
  PairStep source = (*this)[input];
  if (source.held == held) return input;
  if (source.kind == Kind::number && source.low == source.high) return source.held = held, emit(source);
  const Range range = holder_of(range_of(source)) == DType::f32 || held != DType::f32 ? range_of(source) : Range();
  return emit(within(range, {.kind = Kind::convert, .held = held, .inputs = {input, kNoStep, kNoStep}, .dtype = held}));
}

}  // namespace lacuna::detail
