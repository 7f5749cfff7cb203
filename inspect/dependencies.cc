#include "lacuna/inspect/dependencies.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <deque>
#include <set>

#include "lacuna/inspect/detail/culprits.h"
#include "lacuna/inspect/detail/numbers.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/copies.h"
#include "lacuna/sparse/patterns.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tensor_impl.h"
#include "lacuna/tensor/detail/trial.h"

namespace lacuna {

using namespace detail;

namespace {

using Function = std::function<Tensor(const Tensor&)>;

constexpr int kChanges = 4, kChangesInDoubt = 20;

/// Other values for all of x. The first stay inside most domains, and changes 2 and 3 pass any maximum or minimum. Of
/// the later ones, every second is larger than the last, to magnify a slight dependency.
Tensor other_floats(const Tensor& x, int change) {
  std::vector<double> values = x.to_vector<double>();
  double size = largest_finite(values);
  if (size == 0) size = 1;
  const RandomStream stream{split_mix(change, 0)};
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const double uniform = stream.uniform(i), own = std::isfinite(values[i]) ? values[i] : 0;
    if (change == 0) {
      values[i] = (own == 0 ? size : own) * (0.25 + uniform / 2);
    } else if (change == 2 || change == 3) {
      values[i] = size * (change == 2 ? 1 : -1) * (2 + 4 * uniform);
    } else {
      values[i] = own + std::ldexp(size, change % 2 == 0 ? change - 2 : 0) * (2 * uniform - 1);
    }
  }
  return cloned(tensor(values, x.shape()), x.options());
}

/// These stay between x's least and greatest, where an index is valid.
Tensor other_whole_numbers(const Tensor& x, int change) {
  std::vector<int64_t> values = x.to_vector<int64_t>();
  const auto [least, greatest] = std::ranges::minmax(values);
  require(least < greatest, "all of x is ", least, ", so there is no other valid value to try");
  const RandomStream stream{split_mix(change, 0)};
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t drawn = values[static_cast<std::size_t>(stream.uniform(i) * static_cast<double>(values.size()))];
    values[i] = (change < 2 || change > 3) && drawn != values[i] ? drawn : change % 2 == 0 ? greatest : least;
  }
  return cloned(tensor(values, x.shape()), x.options());
}

Tensor other_values(const Tensor& x, int change) {
  return is_floating_point(x.dtype()) ? other_floats(x, change) : other_whole_numbers(x, change);
}

Tensor with_position_of(const Tensor& others, const Tensor& x, int dim, int64_t position) {
  Tensor moved = cloned(x);
  copy(narrowed(moved, dim, position, 1), narrowed(others, dim, position, 1));
  return moved;
}

Tensor call_on_copy(Trial& trial, const Function& f, const Tensor& x) {
  const Override own_errors(current_call(), Call{});
  return trial.call([&] { return f(cloned(x)); });
}

/// A weight of zeros hides all that lies behind it. While this lives, those that f captures hold random numbers.
class RandomWeights {
 public:
  RandomWeights(const Function& f, const Tensor& x) : zeros_(captured_zeros(f, x)) {
    Generator generator;
    for (const Tensor& y : zeros_) {
      if (impl(y).own_slot() == nullptr) continue;  // A constant may be a mask.
      const double size = 1 / std::sqrt(y.dim() == 0 ? 1 : y.size(-1));
      const Tensor values = (0.25 + rand(y.shape(), generator, y.options()) / 2) * size;
      originals_.emplace_back(impl(y), impl(values.requires_grad(y.requires_grad())));
    }
    try {
      Trial trial;
      if (!originals_.empty()) call_on_copy(trial, f, x);
    } catch (const Error&) {
      originals_.clear();  // A layer refuses other weights than those with which it has filled a cache.
    }
  }

  bool leaves_zeros() const { return originals_.size() < zeros_.size(); }

 private:
  static std::vector<Tensor> captured_zeros(const Function& f, const Tensor& x) {
    std::vector<Trial::Captured> captured;
    {
      Trial trial;
      call_on_copy(trial, f, x);
      captured = trial.captured();
    }
    std::vector<Tensor> found;
    for (const auto& [y, location, is_on_tape] : captured) {
      if (is_floating_point(y.dtype()) && y.numel() > 0 && norm_of(y) == 0) found.push_back(y);
    }
    return found;
  }

  const std::vector<Tensor> zeros_;
  std::deque<Override<TensorImpl>> originals_;
};

/// How one position of the output has answered the changes to one position of the input.
///
/// A change may make an op pick another kernel, or add in another order, which moves the last digits of results that do
/// not depend on it. But there are only a few ways to round, so those results keep coming back to the same few values,
/// whereas a dependency, however slight, gives new ones for each change.
struct Response {
  bool depends() const { return is_large || slight_results.size() > most_roundings; }
  bool is_in_doubt() const { return !depends() && !slight_results.empty(); }

  bool is_large = false;
  std::size_t most_roundings = 6;
  std::set<uint64_t> slight_results;  ///< Their hashes.
};

/// The most that another order of rounding moves a result by, as a share of its size. 16 bits are summed in float32.
double rounding_of(DType dtype) {
  if (!is_floating_point(dtype)) return 0;
  return std::ldexp(element_size(dtype) == 2 ? 4 : 128, -mantissa_digits(dtype));
}

/// f's result at x, and how it changes with x.
class Experiment {
 public:
  Experiment(const Function& f, const Tensor& x, int input_dim, const DependencyOptions& options)
      : f_(f), tolerance_(options.tolerance) {
    const Tensor out = call_on_copy(trial_, f, x);
    shape_ = out.shape();
    dim = wrap_dim(options.output_dim.value_or(usual_output_dim(out, x, input_dim)), shape_);
    positions = shape_[dim];
    inner_ = product(shape_, dim + 1, out.dim());
    has_samples = input_dim > 0 && dim > 0 && shape_[0] == x.size(0) && shape_[0] > 1;
    values_ = out.to_vector<double>();
    require(std::ranges::none_of(values_, [](double value) { return std::isnan(value); }),
            "f(x) holds a NaN, which would hide any change");
    size_ = usual_size(values_);
    if (is_floating_point(out.dtype())) rounding_ = std::max(rounding_of(x.dtype()), rounding_of(out.dtype()));
    std::vector<Response> responses(positions);
    require(note_responses(x, responses) && std::ranges::none_of(responses, &Response::depends) &&
                std::ranges::none_of(responses, &Response::is_in_doubt),
            "the function gives different results for the same input; on a GPU, call set_deterministic(true)");
  }

  /// False if the input is outside the function's domain, where a NaN could spread past a mask.
  bool note_responses(const Tensor& input, std::vector<Response>& responses) {
    std::vector<double> found;
    Tensor out;
    try {
      out = call_on_copy(trial_, f_, input);
      found = out.to_vector<double>();
    } catch (const Error&) {
      return false;
    }
    require(out.shape() == shape_, "the output's shape changes with the input's values");
    if (!std::ranges::equal(found, values_, [](double now, double was) { return std::isfinite(now) || now == was; }))
      return false;
    std::vector<uint64_t> hashes(positions);
    for (int64_t i = 0; i < std::ssize(found); ++i) {
      const double change = std::abs(found[i] - values_[i]);
      if (found[i] == values_[i] || change <= tolerance_) continue;
      const int64_t row = i / inner_ % positions;
      if (change >= rounding_ * std::max(size_, std::abs(values_[i]))) responses[row].is_large = true;
      hashes[row] = split_mix(split_mix(hashes[row], i), std::bit_cast<uint64_t>(found[i]));
    }
    for (int64_t row = 0; row < positions; ++row) {
      if (hashes[row] != 0) responses[row].slight_results.insert(hashes[row]);
    }
    return true;
  }

  int dim = 0;
  int64_t positions = 0;
  bool has_samples = false;  ///< Whether x and the result begin with the same batch dimension.

 private:
  const Function& f_;
  const double tolerance_;
  Trial trial_;
  Shape shape_;
  int64_t inner_ = 1;
  std::vector<double> values_;
  double size_ = 0, rounding_ = 0;
};

struct Measurement {
  Pattern dependencies;
  Pattern roundings;  ///< The other pairs whose output has changed.
  bool reads_zeros, has_samples;
  int input_dim, output_dim;
};

Measurement measure(const Function& f, const Tensor& x, const DependencyOptions& options) {
  require(f != nullptr, "the function is empty");
  require_defined(x, "x");
  require(options.tolerance >= 0, "the tolerance must not be negative, but is ", options.tolerance);
  const int dim = wrap_dim(options.input_dim.value_or(usual_input_dim(x)), x.shape());
  const RandomWeights weights(f, x);
  Experiment experiment(f, x, dim, options);
  std::vector<Tensor> others;
  std::vector<int64_t> rows, columns, rounded_rows, rounded_columns;
  for (int64_t column = 0; column < x.size(dim) && x.numel() > 0; ++column) {
    std::vector<Response> responses(experiment.positions);
    std::set<std::vector<double>> tried;
    for (int change = 0; change < kChangesInDoubt; ++change) {
      if (change >= kChanges && std::ranges::none_of(responses, &Response::is_in_doubt)) break;
      if (change == std::ssize(others)) others.push_back(other_values(x, change));
      const Tensor moved = with_position_of(others[change], x, dim, column);
      if (experiment.note_responses(moved, responses))
        tried.insert(narrowed(moved, dim, column, 1).to_vector<double>());
    }
    require(!tried.empty(), "every change to position ", column,
            " of x makes the function fail or give NaN or infinity");
    for (int64_t row = 0; row < experiment.positions; ++row) {
      // Token ids may have few other values to try, and then even a dependency gives few results.
      responses[row].most_roundings = std::min(responses[row].most_roundings, (tried.size() - 1) / 2);
      if (responses[row].depends()) rows.push_back(row);
      if (responses[row].is_in_doubt()) rounded_rows.push_back(row);
    }
    columns.resize(rows.size(), column);
    rounded_columns.resize(rounded_rows.size(), column);
  }
  const Shape shape{experiment.positions, x.size(dim)};
  return {Pattern::from_coo(tensor(rows), tensor(columns), shape),
          Pattern::from_coo(tensor(rounded_rows), tensor(rounded_columns), shape),
          weights.leaves_zeros(),
          experiment.has_samples,
          dim,
          experiment.dim};
}

int64_t first_of(const Tensor& list) { return narrowed(list, 0, 0, 1).item<int64_t>(); }

/// The first of some pairs, and how many they are.
std::string first_pair(const Pattern& pairs, const char* relation, const char* objection) {
  return text("output ", first_of(pairs.rows()), relation, " input ", first_of(pairs.columns()), ", which ", objection,
              pairs.nnz() > 1 ? text("; there are ", pairs.nnz(), " such pairs") : "");
}

/// The op behind the first pair that leaks, on a line of its own.
std::string culprit(const Function& f, const Tensor& x, const Measurement& measurement, const Pattern& allowed) {
  const Pattern leaks = measurement.dependencies & ~allowed;
  const int64_t input = first_of(leaks.columns()), output = first_of(leaks.rows());
  const int input_dim = measurement.input_dim, output_dim = measurement.output_dim;
  const RandomWeights weights(f, x);
  Trial trial;
  const Function recorded = [&](const Tensor& at) {
    const Override own_errors(current_call(), Call{});
    return trial.call([&] { return f(clone(cloned(at).requires_grad(is_floating_point(at.dtype())))); });
  };
  const auto seen_at = [&](const Tensor& at) {
    return narrowed(call_on_copy(trial, f, at), output_dim, output, 1).to_vector<double>();
  };
  for (int change = 0; change < kChangesInDoubt; ++change) {
    try {
      const Tensor changed = with_position_of(other_values(x, change), x, input_dim, input);
      if (seen_at(changed) == seen_at(x)) continue;
      return on_a_new_line(cause_of(Leak{recorded, x, changed, input_dim, output_dim, input, output, allowed}));
    } catch (const Error&) {
      continue;  // The change is outside the function's domain, or the function cannot be recorded.
    }
  }
  return "";
}

CheckResult check_samples(const Function& f, const Tensor& x, DependencyOptions options) {
  options.input_dim = options.output_dim = 0;
  const Measurement measurement = measure(f, x, options);
  const Pattern own = patterns::window(x.size(0), 0), leaks = measurement.dependencies & ~own;
  if (leaks.nnz() == 0) return {true};
  return {false,
          text("sample ", first_of(leaks.rows()), " of the output depends on sample ", first_of(leaks.columns()),
               " of the input; if dimension 0 is meant to mix, set .samples_mix", culprit(f, x, measurement, own))};
}

bool mixes_positions(const Pattern& pattern) {
  return pattern.rows().to_vector<int64_t>() != pattern.columns().to_vector<int64_t>();
}

enum class Claim { only, exactly, causal };

/// A causal function's pattern follows from its length, so none is given.
CheckResult check(const Function& f, const std::optional<Pattern>& given, const Tensor& x,
                  const DependencyOptions& options, Claim claim) {
  const Measurement measurement = measure(f, x, options);
  const Pattern &measured = measurement.dependencies, &roundings = measurement.roundings;
  require(claim != Claim::causal || measured.shape()[1] > 1, "x must have at least two positions, but it is ",
          x.shape());
  const Pattern intended = given ? to(*given, Device::cpu()) : patterns::causal(measured.shape()[1]);
  require(intended.shape() == measured.shape(), "the pattern is ", intended.shape(),
          ", but the output and the input have ", measured.shape(),
          " positions; input_dim and output_dim say where those run");
  const Pattern leaks = measured & ~intended, missing = intended & ~(measured | roundings);
  if (leaks.nnz() > 0) {
    return {false,
            first_pair(leaks, " depends on", claim == Claim::causal ? "comes later" : "the pattern does not allow") +
                culprit(f, x, measurement, intended)};
  }
  if (claim == Claim::exactly && missing.nnz() > 0)
    return {false, first_pair(missing, " does not depend on", "the pattern expects")};
  if (measured.nnz() == 0) return {false, "the output does not depend on the input at all"};
  if (measurement.reads_zeros && mixes_positions(intended) && !mixes_positions(measured))
    return {false, "each output depends only on its own input, but the function reads zeros that may hide the rest"};
  if (measurement.has_samples && !options.samples_mix) {
    if (CheckResult samples = check_samples(f, x, options); !samples) return samples;
  }
  const int64_t excused = (roundings & ~intended).nnz();
  return {true, excused == 0 ? "" : text("only the rounding changes in ", excused, " pairs outside the pattern")};
}

}  // namespace

Pattern dependencies(const Function& f, const Tensor& x, const DependencyOptions& options) {
  const OpScope scope("dependencies");
  return measure(f, x, options).dependencies;
}

CheckResult depends_only_on(const Function& f, const Pattern& allowed, const Tensor& x,
                            const DependencyOptions& options) {
  const OpScope scope("depends_only_on");
  return check(f, allowed, x, options, Claim::only);
}

CheckResult depends_exactly_on(const Function& f, const Pattern& expected, const Tensor& x,
                               const DependencyOptions& options) {
  const OpScope scope("depends_exactly_on");
  return check(f, expected, x, options, Claim::exactly);
}

CheckResult is_causal(const Function& f, const Tensor& x, const DependencyOptions& options) {
  const OpScope scope("is_causal");
  return check(f, std::nullopt, x, options, Claim::causal);
}

}  // namespace lacuna
