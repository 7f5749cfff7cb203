#include "lacuna/sparse/attention/function/linear_sum.h"

#include <algorithm>
#include <cmath>

namespace lacuna::detail {

using Kind = PairStep::Kind;

LinearSum::LinearSum(const PairProgram& program, int position) {
  const std::vector<PairStep>& steps = program.steps;
  const auto is_exact = [&](int i) {
    return i == kNoStep || (steps[i].held == DType::f32 && std::isfinite(steps[i].low) && std::isfinite(steps[i].high));
  };
  const auto whole = [&](int i) { return static_cast<uint32_t>(static_cast<int64_t>(steps[i].number)); };
  std::vector<uint32_t> factors(position + 1);
  std::vector<bool> is_reached(position + 1);
  const auto reach = [&](int i, uint32_t factor) { factors[i] += factor, is_reached[i] = true; };
  reach(position, 1);
  for (int i = position; i >= 0; --i) {
    if (!is_reached[i]) continue;
    const PairStep& step = steps[i];
    const int a = step.inputs[0], b = step.inputs[1];
    const uint32_t factor = factors[i];
    const bool opens = is_exact(i) && std::ranges::all_of(step.inputs, is_exact);
    const auto applies = [&](Formula formula) { return opens && step.kind == Kind::apply && step.formula == formula; };
    if (opens && step.kind == Kind::number) {
      constant += factor * whole(i);
    } else if (opens && step.kind == Kind::check) {
      checks.push_back(i), reach(a, factor);
    } else if (applies(Formula::add) || applies(Formula::subtract)) {
      reach(a, factor), reach(b, applies(Formula::add) ? factor : 0 - factor);
    } else if (applies(Formula::multiply) && (steps[a].kind == Kind::number || steps[b].kind == Kind::number)) {
      steps[b].kind == Kind::number ? reach(a, factor * whole(b)) : reach(b, factor * whole(a));
    } else {
      terms.push_back({i, factor, !step.by_key ? Side::query : step.by_query ? Side::pair : Side::key});
    }
  }
}

bool checks_differ_by_head(const PairProgram& program) {
  std::vector<bool> differs;
  for (const PairStep& step : program.steps) {
    bool own = step.kind == Kind::input || (step.kind == Kind::coordinate && step.which < kQueryAxis);
    if (step.kind == Kind::read)
      own = (program.reads[step.which].batch_stride | program.reads[step.which].head_stride) != 0;
    differs.push_back(own || std::ranges::any_of(step.inputs, [&](int i) { return i != kNoStep && differs[i]; }));
    if (step.kind == Kind::check && differs.back()) return true;
  }
  return false;
}

}  // namespace lacuna::detail
