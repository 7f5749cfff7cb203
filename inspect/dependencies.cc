#include "lacuna/inspect/dependencies.h"

#include <algorithm>
#include <cmath>

#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/random_replay.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;
using std::int64_t;

namespace {

using Function = std::function<Tensor(const Tensor&)>;

constexpr int kTrials = 4;

/// Other values for all of x. The first stay inside most domains, and the last two pass any maximum or minimum.
Tensor other_floats(const Tensor& x, int trial) {
  std::vector<double> values = x.to_vector<double>();
  double size = 0;
  for (const double value : values) size = std::isfinite(value) ? std::max(size, std::abs(value)) : size;
  if (size == 0) size = 1;
  const RandomStream stream{split_mix(trial, 0)};
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const double uniform = stream.uniform(i), own = std::isfinite(values[i]) ? values[i] : 0;
    values[i] = trial == 0   ? (own == 0 ? size : own) * (0.25 + uniform / 2)
                : trial == 1 ? own + size * (2 * uniform - 1)
                             : size * (trial == 2 ? 1 : -1) * (2 + 4 * uniform);
  }
  return cloned(tensor(values, x.shape()), x.options());
}

/// These stay between x's least and greatest, where an index is valid.
Tensor other_whole_numbers(const Tensor& x, int trial) {
  std::vector<int64_t> values = x.to_vector<int64_t>();
  const auto [least, greatest] = std::ranges::minmax(values);
  require(least < greatest, "all of x is ", least, ", so there is no other valid value to try");
  const RandomStream stream{split_mix(trial, 0)};
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t drawn = values[static_cast<std::size_t>(stream.uniform(i) * static_cast<double>(values.size()))];
    values[i] = trial < 2 && drawn != values[i] ? drawn : trial % 2 == 0 ? greatest : least;
  }
  return cloned(tensor(values, x.shape()), x.options());
}

/// f's result at x, and how it changes with x.
class Experiment {
 public:
  Experiment(const Function& f, const Tensor& x, const DependencyOptions& options)
      : f_(f), tolerance_(options.tolerance) {
    const Tensor out = call(cloned(x));
    shape_ = out.shape();
    const int dim = wrap_dim(options.output_dim, shape_);
    positions = shape_[dim];
    inner_ = product(shape_, dim + 1, out.dim());
    values_ = out.to_vector<double>();
    require(std::ranges::none_of(values_, [](double value) { return std::isnan(value); }),
            "f(x) holds a NaN, which would hide any change");
    std::vector<bool> changed(positions);
    require(mark_changes(cloned(x), changed) && std::ranges::count(changed, true) == 0,
            "the function gives different results for the same input; on a GPU, call set_deterministic(true)");
  }

  /// False if the input is outside the function's domain, where a NaN could spread past a mask.
  bool mark_changes(const Tensor& input, std::vector<bool>& changed) {
    std::vector<double> found;
    Tensor out;
    try {
      out = call(input);
      found = out.to_vector<double>();
    } catch (const Error&) {
      return false;
    }
    require(out.shape() == shape_, "the output's shape changes with the input's values");
    if (!std::ranges::equal(found, values_, [](double now, double was) { return std::isfinite(now) || now == was; }))
      return false;
    for (int64_t i = 0; i < std::ssize(found); ++i) {
      if (std::abs(found[i] - values_[i]) > tolerance_) changed[i / inner_ % positions] = true;
    }
    return true;
  }

  int64_t positions = 0;

 private:
  Tensor call(const Tensor& input) {
    const RandomReplay replay(random_log_);
    const Override own_errors(current_call(), Call{});
    return f_(input);
  }

  const Function& f_;
  const double tolerance_;
  std::vector<RandomStream> random_log_;
  Shape shape_;
  int64_t inner_ = 1;
  std::vector<double> values_;
};

/// The first of some pairs, and how many they are.
std::string first_pair(const Pattern& pairs, const char* relation, const char* objection) {
  const auto first = [](const Tensor& list) { return narrowed(list, 0, 0, 1).item<int64_t>(); };
  return text("output ", first(pairs.rows()), relation, " input ", first(pairs.columns()), ", which the pattern ",
              objection, pairs.nnz() > 1 ? text("; there are ", pairs.nnz(), " such pairs") : "");
}

CheckResult compare(const Pattern& measured, const Pattern& given, bool is_exact) {
  require(given.shape() == measured.shape(), "the pattern is ", given.shape(), ", but the output and the input have ",
          measured.shape(), " positions; input_dim and output_dim say where those run");
  const Pattern intended = to(given, Device::cpu()), leaks = measured & ~intended, missing = intended & ~measured;
  if (leaks.nnz() > 0) return {false, first_pair(leaks, " depends on", "does not allow")};
  if (is_exact && missing.nnz() > 0) return {false, first_pair(missing, " does not depend on", "expects")};
  if (measured.nnz() == 0 && intended.nnz() > 0) return {false, "the output does not depend on the input at all"};
  return {true};
}

}  // namespace

Pattern dependencies(const Function& f, const Tensor& x, const DependencyOptions& options) {
  const OpScope scope("dependencies");
  require(f != nullptr, "the function is empty");
  require_defined(x, "x");
  require(options.tolerance >= 0, "the tolerance must not be negative, but is ", options.tolerance);
  const int dim = wrap_dim(options.input_dim, x.shape());
  Experiment experiment(f, x, options);
  std::vector<Tensor> others;
  for (int trial = 0; trial < kTrials && x.numel() > 0; ++trial)
    others.push_back(is_floating_point(x.dtype()) ? other_floats(x, trial) : other_whole_numbers(x, trial));

  std::vector<int64_t> rows, columns;
  for (int64_t column = 0; column < x.size(dim) && x.numel() > 0; ++column) {
    std::vector<bool> changed(experiment.positions);
    bool is_measured = false;
    for (const Tensor& other : others) {
      const Tensor moved = cloned(x);
      copy(narrowed(moved, dim, column, 1), narrowed(other, dim, column, 1));
      is_measured = experiment.mark_changes(moved, changed) || is_measured;
    }
    require(is_measured, "every change to position ", column, " of x makes the function fail or give NaN or infinity");
    for (int64_t row = 0; row < experiment.positions; ++row) {
      if (changed[row]) rows.push_back(row);
    }
    columns.resize(rows.size(), column);
  }
  return Pattern::from_coo(tensor(rows), tensor(columns), {experiment.positions, x.size(dim)});
}

CheckResult depends_only_on(const Function& f, const Pattern& allowed, const Tensor& x,
                            const DependencyOptions& options) {
  const OpScope scope("depends_only_on");
  return compare(dependencies(f, x, options), allowed, false);
}

CheckResult depends_exactly_on(const Function& f, const Pattern& expected, const Tensor& x,
                               const DependencyOptions& options) {
  const OpScope scope("depends_exactly_on");
  return compare(dependencies(f, x, options), expected, true);
}

}  // namespace lacuna
