#include "lacuna/sparse/patterns.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "lacuna/engine/modes.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/fuse.h"
#include "lacuna/sparse/pattern/pattern_impl.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/random_stream.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::patterns {

using namespace detail;

Pattern full(int64_t rows, int64_t columns) {
  const OpScope scope("patterns::full");
  return pattern_by_rows({rows, columns}, [&](RunRows& runs, int64_t /*i*/) { runs.add(Run::of(0, columns)); });
}

Pattern causal(int64_t n) {
  const OpScope scope("patterns::causal");
  return pattern_by_rows({n, n}, [](RunRows& runs, int64_t i) { runs.add(Run::of(0, i + 1)); });
}

Pattern window(int64_t n, int64_t radius) {
  const OpScope scope("patterns::window");
  return dilated(n, radius, 1);
}

Pattern rectangular::causal(int64_t queries, int64_t keys) {
  const OpScope scope("patterns::rectangular::causal");
  return pattern_by_rows(
      {queries, keys}, [&](RunRows& runs, int64_t i) { runs.add(Run::of(0, keys).within(0, i + keys - queries + 1)); });
}

Pattern rectangular::window(int64_t queries, int64_t keys, int64_t radius) {
  const OpScope scope("patterns::rectangular::window");
  require(radius >= 0, "radius must not be negative, but is ", radius);
  return pattern_by_rows({queries, keys}, [&](RunRows& runs, int64_t i) {
    const int64_t position = i + keys - queries, reach = std::min(radius, keys + queries);
    runs.add(Run::of(0, keys).within(position - reach, position + reach + 1));
  });
}

Pattern dilated(int64_t n, int64_t radius, int64_t dilation) {
  const OpScope scope("patterns::dilated");
  require(radius >= 0, "radius must not be negative, but is ", radius);
  require(dilation > 0, "dilation must be positive, not ", dilation);
  return pattern_by_rows({n, n}, [&](RunRows& runs, int64_t i) {
    const auto reach = [&](int64_t room) { return std::min(radius, dilation > 1 ? room / dilation : room); };
    const int64_t before = reach(i), after = reach(n - 1 - i);
    runs.add(Run::of(i - before * dilation, before + 1 + after, dilation));
  });
}

Pattern global(int64_t n, const std::vector<int64_t>& tokens) {
  const OpScope scope("patterns::global");
  checked_pattern_shape({n, n});
  std::vector<int64_t> sorted = tokens;
  std::ranges::sort(sorted);
  sorted.erase(std::ranges::unique(sorted).begin(), sorted.end());
  RunRows columns(1);
  for (const int64_t token : sorted) {
    require(token >= 0 && token < n, "token ", token, " is out of range for length ", n);
    columns.add(Run::of(token, 1));
  }
  return striped_pattern(n, columns.runs(), true);
}

Pattern documents(const std::vector<int64_t>& lengths) {
  const OpScope scope("patterns::documents");
  int64_t n = 0;
  for (const int64_t length : lengths) {
    require(length >= 0 && length <= INT32_MAX, "a document cannot have length ", length);
    n += length;
  }
  auto next = lengths.begin();
  int64_t begin = 0, end = 0;
  return pattern_by_rows({n, n}, [&](RunRows& runs, int64_t i) {
    while (i == end) begin = std::exchange(end, end + *next++);
    runs.add(Run::of(begin, end - begin));
  });
}

Pattern from_rule(int64_t rows, int64_t columns, const std::function<Tensor(const Tensor&, const Tensor&)>& rule,
                  Device device) {
  const OpScope scope("patterns::from_rule");
  require(rule != nullptr, "the rule is empty");
  checked_pattern_shape({rows, columns});
  const NoGrad unrecorded;
  const NoCapture outside;
  const TensorOptions whole(DType::i64, device);
  const int64_t stretch = std::max<int64_t>((int64_t{1} << 22) / std::max<int64_t>(columns, 1), 1);
  const Tensor j = arange(columns, whole);
  Tensor allowed;
  RunRows found(1);
  const auto fill = [&](RunRows& runs, int64_t row) {
    if (row % stretch == 0) {
      const Shape shape(std::min(stretch, rows - row), columns);
      const Tensor i = reshaped(arange(row, row + shape[0], 1, whole), {shape[0], 1});
      allowed = fuse([&] { return rule(i, j); });
      require(allowed.dtype() == DType::boolean, "the rule must return booleans, not ", allowed.dtype());
      require_broadcasts_to(allowed.shape(), "the rule's result", shape);
      allowed = packed(broadcast(allowed, shape), {DType::boolean, Device::cpu()});
    }
    const std::string_view bytes(elements<char>(allowed) + row % stretch * columns, columns);
    found.clear();
    for (std::size_t begin = 0, end = 0; (begin = bytes.find('\1', end)) != std::string_view::npos;) {
      end = std::min(bytes.find('\0', begin), bytes.size());
      found.add(Run::of(static_cast<int64_t>(begin), static_cast<int64_t>(end - begin)));
    }
    runs.add_with_strides(found.runs());
  };
  return pattern_by_rows({rows, columns}, fill, device);
}

Pattern from_predicate(int64_t rows, int64_t columns, const std::function<bool(int64_t, int64_t)>& allows) {
  const OpScope scope("patterns::from_predicate");
  require(allows != nullptr, "the predicate is empty");
  return pattern_by_rows({rows, columns}, [&](RunRows& runs, int64_t i) {
    for (int64_t j = 0; j < columns; ++j) {
      if (allows(i, j)) runs.add(Run::of(j, 1));
    }
  });
}

Pattern random(int64_t rows, int64_t columns, double density, Generator& generator) {
  const OpScope scope("patterns::random");
  require_probability(density, "density");
  checked_pattern_shape({rows, columns});
  if (density == 1) return full(rows, columns);
  require_memory(Device::cpu(), static_cast<int64_t>(static_cast<double>(rows * columns) * density * (1 - density)),
                 sizeof(Run));
  const RandomStream stream = RandomStream::draw(generator);
  int64_t drawn = 0;
  return pattern_by_rows({rows, columns}, [&](RunRows& runs, int64_t /*row*/) {
    // The gaps between entries are geometric.
    for (int64_t column = 0; density > 0; ++column) {
      const double gap = std::log1p(-stream.uniform(drawn++)) / std::log1p(-density);
      if (gap >= static_cast<double>(columns - column)) break;
      runs.add(Run::of(column += static_cast<int64_t>(gap), 1));
    }
  });
}

Pattern random_weighted(const Tensor& weights, int64_t nnz, Generator& generator) {
  const OpScope scope("patterns::random_weighted");
  require_float(weights, "weights");
  checked_pattern_shape(weights.shape());
  const std::vector<double> values = weights.to_vector<double>();
  HostVector<std::pair<double, int64_t>> arrivals;
  for (int64_t at = 0; at < std::ssize(values); ++at) {
    require(values[at] >= 0 && std::isfinite(values[at]), "weights must be finite and not negative, but one is ",
            values[at]);
    if (values[at] > 0) arrivals.emplace_back(values[at], at);
  }
  require(nnz >= 0 && nnz <= std::ssize(arrivals), "cannot draw ", nnz, " of the ", arrivals.size(),
          " pairs that have weight");
  // Each pair arrives after an exponential wait whose rate is its weight, and the first to arrive are taken.
  const RandomStream stream = RandomStream::draw(generator);
  for (auto& [wait, at] : arrivals) wait = std::log(-std::log1p(-stream.uniform(at))) - std::log(wait);
  std::ranges::nth_element(arrivals, arrivals.begin() + nnz);
  const Tensor mask = zeros(weights.shape(), DType::boolean);
  bool* present = mask.data<bool>();
  for (int64_t i = 0; i < nnz; ++i) present[arrivals[i].second] = true;
  return to(Pattern::from_dense(mask), weights.device());
}

Tensor alibi_slopes(int64_t heads) {
  const OpScope scope("patterns::alibi_slopes");
  Tensor slopes = empty({heads}, DType::f64);
  // Heads beyond a power of two take every other slope of the next power's list.
  const auto whole = static_cast<double>(std::bit_floor(static_cast<uint64_t>(heads)));
  for (int64_t head = 0; head < heads; ++head) {
    const auto number = static_cast<double>(head);
    slopes.data<double>()[head] = std::exp2(-8 * (number < whole ? number + 1 : number - whole + 0.5) / whole);
  }
  return slopes;
}

Pattern alibi(int64_t heads, int64_t n, double threshold) {
  const OpScope scope("patterns::alibi");
  require(!std::isnan(threshold), "threshold is NaN");
  const std::vector<double> slopes = alibi_slopes(heads).to_vector<double>();
  return pattern_by_rows({heads, n, n}, [&](RunRows& runs, int64_t row) {
    const double slope = slopes[row / n];
    auto radius = static_cast<int64_t>(std::clamp(std::ceil(threshold / slope), -1.0, static_cast<double>(n)));
    while (radius >= 0 && slope * static_cast<double>(radius) >= threshold) --radius;
    runs.add(Run::of(0, n).within(row % n - radius, row % n + radius + 1));
  });
}

Pattern symmetrize(const Pattern& graph) {
  const OpScope scope("patterns::symmetrize");
  return graph | transpose(graph);
}

Pattern with_self_loops(const Pattern& graph) {
  const OpScope scope("patterns::with_self_loops");
  // It is kept, since a layer asks at every step.
  return graph.impl()
      .plan(Device::cpu(), 0, [&] { return graph | window(graph.impl().height, 0); })
      .at(graph.positions());
}

Tensor degrees(const Pattern& graph) {
  const OpScope scope("patterns::degrees");
  const Tensor offsets = graph.impl().is_structured() ? graph.row_offsets() : graph.impl().csr(graph.device()).offsets;
  const int64_t rows = graph.impl().row_count();
  return owning(reshaped(narrowed(offsets, 0, 1, rows) - narrowed(offsets, 0, 0, rows), leading(graph.shape(), 1)));
}

Pattern block_diagonal(const std::vector<Pattern>& blocks) {
  const OpScope scope("patterns::block_diagonal");
  Shape shape(0, 0);
  for (const Pattern& block : blocks) {
    require(block.shape().size() == 2, "each block must be [M, N], but one has shape ", block.shape());
    shape = {shape[0] + block.impl().height, shape[1] + block.impl().width};
  }
  RunRows runs(checked_pattern_shape(shape));
  int64_t left = 0, run_count = 0;
  for (const Pattern& block : blocks) run_count += std::ssize(block.impl().runs().runs());
  runs.reserve(run_count);
  for (const Pattern& block : blocks) {
    const RunRows& own = block.impl().runs();
    for (int64_t row = 0; row < own.size(); ++row) {
      for (const Run run : own[row]) runs.add(Run::of(left + run.first, run.count, run.step));
      runs.end_row();
    }
    left += block.impl().width;
  }
  return make_pattern(shape, std::move(runs), blocks.empty() ? Device::cpu() : blocks[0].device());
}

Pattern stack(const std::vector<Pattern>& layers) {
  const OpScope scope("patterns::stack");
  require(!layers.empty(), "there are no patterns to stack");
  std::vector<const RunRows*> sources;
  Positions positions;
  for (const Pattern& layer : layers) {
    require(layer.shape() == layers[0].shape(), "shapes ", layers[0].shape(), " and ", layer.shape(), " differ");
    sources.push_back(&layer.impl().runs());
    positions = positions.with(layer.positions());
  }
  const int64_t each = sources[0]->size();
  return sized_pattern_by_rows(
             concatenated(layers.size(), layers[0].shape()),
             [&](RunRows& runs, int64_t row) { runs.add((*sources[row / each])[row % each]); }, layers[0].device())
      .at(positions);
}

}  // namespace lacuna::patterns
