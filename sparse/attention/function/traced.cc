#include "lacuna/sparse/attention/function/traced.h"

#include <algorithm>

#include "lacuna/engine/detail/walk.h"
#include "lacuna/ops/detail/vocabulary.h"

namespace lacuna::detail {

using Kind = PairStep::Kind;

TracedFunction::TracedFunction(const Setting& setting, const Function& function, std::vector<Tensor>& tables)
    : tracer_(setting.name, setting.channels, setting.options.device), first_table_(tables.size()) {
  ProgramBuilder& steps = tracer_.steps;
  const DType dtype = setting.options.dtype;
  const bool is_product = setting.channels > 0;
  steps.program.query_offset = setting.query_offset;
  for (const Axis axis : {kBatchAxis, kHeadAxis, kQueryAxis, kKeyAxis}) {
    const int step = steps.coordinate(axis, axis == kQueryAxis ? setting.query_offset : 0, setting.sizes[axis]);
    coordinates_.push_back(tracer_.symbol(step, {}, DType::i64));
  }
  for (int which = 0; which < (is_product ? 2 : 1); ++which) {
    const int step = steps.emit({.kind = Kind::input,
                                 .held = dtype,
                                 .which = which,
                                 .has_channels = is_product,
                                 .by_query = true,
                                 .by_key = true});
    inputs_.push_back(tracer_.symbol(step, is_product ? Shape(setting.channels) : Shape(), dtype, is_grad_enabled()));
  }

  tracer_.run([&] {
    const uint64_t first = next_node_order();
    const Tensor result = function(inputs_, {coordinates_[0], coordinates_[1], coordinates_[2], coordinates_[3]});
    require(result.defined(), "the ", setting.name, " function returned an undefined tensor");
    require(result.numel() == 1 && result.dtype() == dtype, "the ", setting.name,
            " function must return one number of ", dtype, " for the pair, but it returned ",
            Described{result.shape(), result.options()},
            is_product && result.numel() > 1 ? "; reduce it, as with sum(x, -1)" : "");
    result_ = tracer_.symbol_for(result);
    steps.program.value = steps.fitted(tracer_.step_of(result_), dtype, false);
    tracer_.cut_off(result_, first);
    if (!setting.are_distances_known) require_rows_alone(setting);
    if (result_.requires_grad()) differentiate();
  });

  program_ = steps.program;
  const auto numbers = std::ranges::count_if(
      program_.steps, [](const PairStep& step) { return step.kind == Kind::number || step.kind == Kind::check; });
  require(std::ssize(program_.reads) <= PairProgram::kMostReads && numbers <= PairProgram::kMostNumbers &&
              std::ssize(program_.steps) <= PairProgram::kMostSteps,
          "the ", setting.name, " function and its gradient have ", program_.reads.size(), " reads of tensors, ",
          numbers, " numbers and ", program_.steps.size(), " steps, but the limits are ", PairProgram::kMostReads, ", ",
          PairProgram::kMostNumbers, " and ", PairProgram::kMostSteps);
  for (const PairStep& step : program_.steps)
    mark_numbers({static_cast<double>(step.formula), step.number, static_cast<double>(step.inputs[0])});
  mark_numbers({static_cast<double>(setting.query_offset)});
  for (PairTracer::Read& read : tracer_.reads) tables.push_back(std::exchange(read.table, {}));
}

/// The queries may be the first of the keys or the last, so their numbers can only pick the rows of their own tables.
void TracedFunction::require_rows_alone(const Setting& setting) const {
  bool is_safe = !tracer_.computes_with_query;
  for (const PairTracer::Read& read : tracer_.reads) {
    for (int dim = 0; dim < std::ssize(read.indices); ++dim)
      is_safe =
          is_safe && (read.indices[dim] != PairTracer::kQueryStep || read.table.size(dim) == setting.sizes[kQueryAxis]);
  }
  require(is_safe, "the ", setting.name, " function uses at.query, but it is not plain where these ",
          setting.sizes[kQueryAxis], " queries stand among the ", setting.sizes[kKeyAxis],
          " keys; set query_offset to ", "the number of the first, which is N - M if they are the last");
}

void TracedFunction::differentiate() {
  ProgramBuilder& steps = tracer_.steps;
  std::vector<Tensor> wanted = inputs_;
  for (const PairTracer::Read& read : tracer_.reads) {
    if (read.symbol.requires_grad()) wanted.push_back(read.symbol);
  }
  const int upstream = steps.emit({.kind = Kind::upstream, .held = result_.dtype(), .by_query = true, .by_key = true});
  Walk walk(result_, {.seed = tracer_.symbol(upstream, result_.shape(), result_.dtype()), .retain_graph = true},
            {Targets::Kind::listed, wanted});
  walk.run();
  const auto gradient_of = [&](const Tensor& symbol) {
    const Tensor& gradient = walk.gradient_of(impl(symbol).slot.get());
    if (!gradient.defined()) return kNoStep;
    const PairStep like = steps[tracer_.step_of(symbol)];
    return steps.fitted(tracer_.step_of(gradient), like.held, like.has_channels);
  };
  for (std::size_t i = 0; i < inputs_.size(); ++i) steps.program.input_gradients[i] = gradient_of(inputs_[i]);
  for (std::size_t i = 0; i < tracer_.reads.size(); ++i) {
    const Tensor symbol = tracer_.reads[i].symbol;
    const int gradient = symbol.requires_grad() ? gradient_of(symbol) : kNoStep;
    steps.program.reads[i].gradient = gradient;
  }
}

}  // namespace lacuna::detail
