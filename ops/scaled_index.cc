#include "lacuna/engine/detail/in_place.h"
#include "lacuna/ops/detail/positions.h"
#include "lacuna/ops/detail/scaled_index_kernels.h"
#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/tensor/detail/tensor_impl.h"

// scaled_index_add and index_select_cat, whose kernels scale and move whole slices along dim 0.

namespace lacuna {

using namespace detail;

namespace {

/// Jobs, and the tensors that they point into.
struct Jobs {
  void* ready(const Tensor& x) { return kept.emplace_back(packed(x, kernel_dtype(x))).data_ptr(); }

  void add(void* table, void* picked, const Tensor& index, const Shape& shape, const void* base = nullptr) {
    const auto* positions = elements<int64_t>(kept.emplace_back(checked_positions(index, shape[0])));
    require(shape[0] > 0 || index.numel() == 0, "the index lists slices, but shape ", shape, " has none");
    if (shape.numel() > 0)
      list.push_back({table, picked, positions, shape[0], index.numel(), shape.numel() / shape[0], base});
  }

  SliceScaling scaling(const Tensor& like, const IndexAddOptions& options) {
    const Tensor& values = kept.emplace_back(
        options.scaling.defined() ? packed(options.scaling, kernel_dtype(options.scaling)) : Tensor());
    return {"scaled_index_add",
            kernel_dtype(like),
            options.alpha,
            elements<void>(values),
            values.defined() ? values.numel() : 1,
            values.defined() && element_size(values.dtype()) == 2};
  }

  std::vector<SliceJob> list;
  std::vector<Tensor> kept;
};

void check_arguments(const Tensor& x, const Tensor& index, const Tensor& source, const Tensor& scaling) {
  require_float(x, "x");
  Pairing::of_slices("scaled_index_add", x, 0, index).require_source(x, source);
  if (!scaling.defined()) return;
  require_parameter_for(x, scaling, "scaling", scaling.shape());
  require(scaling.dim() < x.dim() && concatenated(leading(x.shape(), scaling.dim()), scaling.shape()) == x.shape(),
          "scaling has shape ", scaling.shape(), ", which is not the end of a slice of ", x.shape());
}

Gradients scaled_add_gradients(const RuleContext& c, double alpha) {
  const Tensor &index = c.saved[0], &source = c.saved[1], &scaling = c.saved[2];
  if (!c.needs(1) && !c.needs(2)) return {c.grad, {}, {}};
  if (is_grad_enabled() || c.grad.numel() == 0 || index.numel() == 0) {
    const Tensor picked = widened(index_select(c.grad, 0, index)) * alpha;
    return {c.grad, to(scaling.defined() ? picked * widened(scaling) : picked, c.grad.dtype()),
            c.needs(2) ? to(sum_to(picked * widened(source), scaling.shape()), scaling.dtype()) : Tensor()};
  }
  Jobs jobs;
  const Tensor source_grad =
      empty(Pairing::of_slices("scaled_index_add", c.grad, 0, index).picked, {kernel_dtype(c.grad), c.grad.device()});
  jobs.add(jobs.ready(c.grad), source_grad.data_ptr(), index, c.grad.shape());
  const SliceScaling factors = jobs.scaling(c.grad, {scaling, alpha});
  const SliceKernels& run = kernels<SliceKernels>(c.grad.device());
  Tensor scaling_grad;
  if (c.needs(2))
    scaling_grad = packed(
        reshaped(sum(run.take_and_correlate(jobs.list[0], factors, jobs.ready(source)).tensor(), 0), scaling.shape()),
        scaling.dtype());
  else
    run.take(jobs.list, factors);
  return {c.grad, packed(source_grad, c.grad.dtype()), scaling_grad};
}

/// Writes `out`, which is contiguous and in kernel_dtype, and may be x.
Tensor add_and_record(const Tensor& out, const Tensor& x, const Tensor& index, const Tensor& source,
                      const IndexAddOptions& options) {
  if (piles_up(index, index.numel(), x.dtype())) {
    const auto wide = [](const Tensor& each) { return packed(each, DType::f64); };
    copy(out, scaled_index_add(wide(x), index, wide(source), {wide(options.scaling), options.alpha}));
  } else if (out.data_ptr() == x.data_ptr() && element_size(x.dtype()) > 2 && !options.scaling.defined() &&
             options.alpha == 1 && source.numel() > 0 && x.numel() > 0) {
    // Nothing is scaled, copied or rounded, so one kernel is enough.
    const Pairing pairing = Pairing::of_slices("scaled_index_add", x, 0, index);
    kernels<IndexKernels>(x.device())
        .scatter_add(pairing.lookup(out, packed(source), checked_positions(index, x.size(0))));
  } else {
    Jobs jobs;
    jobs.add(out.data_ptr(), jobs.ready(source), index, x.shape(), jobs.ready(x));
    const SliceScaling factors = jobs.scaling(x, options);
    if (!jobs.list.empty()) kernels<SliceKernels>(x.device()).add(jobs.list, factors);
  }
  return record("scaled_index_add", packed(out, x.dtype()), {x, source, options.scaling},
                {index, only_if(options.scaling.requires_grad(), source), options.scaling},
                [alpha = options.alpha](const RuleContext& c) { return scaled_add_gradients(c, alpha); });
}

/// Gives each source the part of a flat gradient that came from it.
Gradients spread_over_sources(const RuleContext& c, const std::vector<Shape>& shapes) {
  Jobs jobs;
  const TensorOptions options(kernel_dtype(c.grad), c.grad.device());
  const Tensor flat = is_grad_enabled() ? c.grad : packed(c.grad, options);
  Gradients gradients(shapes.size());
  int64_t begin = 0;
  for (int i = 0; i < std::ssize(shapes); ++i) {
    Shape picked = shapes[i];
    picked[0] = c.saved[i].numel();
    const Tensor part = slice(flat, 0, begin, begin + picked.numel());
    begin += picked.numel();
    if (!c.needs(i)) continue;
    if (is_grad_enabled() || piles_up(c.saved[i], picked[0], options.dtype))
      gradients[i] = index_add(zeros(shapes[i], flat.options()), 0, c.saved[i], reshape(part, picked));
    else
      jobs.add((gradients[i] = empty(shapes[i], options)).data_ptr(), part.data_ptr(), c.saved[i], shapes[i]);
  }
  if (!jobs.list.empty()) kernels<SliceKernels>(options.device).add(jobs.list, {"index_select_cat", options.dtype});
  for (Tensor& gradient : gradients) gradient = packed(gradient, c.grad.dtype());
  return gradients;
}

}  // namespace

Tensor scaled_index_add(const TensorArg& x, const Tensor& index, const Tensor& source, const IndexAddOptions& options) {
  const OpScope scope("scaled_index_add", x);
  check_arguments(x, index, source, options.scaling);
  return add_and_record(empty(x.shape(), {kernel_dtype(x), x.device()}), x, index, source, options);
}

Tensor scaled_index_add_(const TensorArg& x, const Tensor& index, const Tensor& source,
                         const IndexAddOptions& options) {
  const OpScope scope("scaled_index_add_", x);
  check_arguments(x, index, source, options.scaling);
  const bool for_source = check_write(x, source), is_recorded = check_write(x, options.scaling) || for_source;
  const auto apart = [&](const Tensor& read) {
    return read.defined() && impl(read).storage == impl(x).storage ? clone(read) : read;
  };
  const Tensor result =
      add_and_record(packed(x, kernel_dtype(x)), x, index, apart(source), {apart(options.scaling), options.alpha});
  if (is_recorded) {
    overwrite_recorded(x, result);
  } else {
    if (result.data_ptr() != x.data_ptr()) copy(x, result);
    note_write(x);
  }
  return x;
}

Tensor index_select_cat(const std::vector<Tensor>& sources, const std::vector<Tensor>& indices,
                        SourceLocation location) {
  const OpScope scope("index_select_cat", location);
  require(!sources.empty() && sources.size() == indices.size(),
          "there must be one index for each source, and a source, but there are ", indices.size(), " and ",
          sources.size());
  std::vector<Shape> shapes;
  std::vector<int64_t> ends{0};
  for (std::size_t i = 0; i < sources.size(); ++i) {
    require_alike(sources[0], "the first source", sources[i], "another");
    require_float(sources[i], "a source");
    const int64_t count = Pairing::of_slices("index_select_cat", sources[i], 0, indices[i]).picked.numel();
    require_memory(sources[i].device(), count, 1);
    shapes.push_back(sources[i].shape());
    ends.push_back(ends.back() + count);
  }
  const Tensor out = empty({ends.back()}, {kernel_dtype(sources[0]), sources[0].device()});
  Jobs jobs;
  for (std::size_t i = 0; i < sources.size(); ++i)
    jobs.add(jobs.ready(sources[i]), narrowed(out, 0, ends[i], ends[i + 1] - ends[i]).data_ptr(), indices[i],
             shapes[i]);
  if (out.numel() > 0) kernels<SliceKernels>(out.device()).take(jobs.list, {"index_select_cat", out.dtype()});
  return record("index_select_cat", packed(out, sources[0].dtype()), sources, indices,
                [shapes](const RuleContext& c) { return spread_over_sources(c, shapes); });
}

}  // namespace lacuna
