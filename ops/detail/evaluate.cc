#include "lacuna/ops/detail/evaluate.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/tensor/detail/tensor_impl.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna::detail {
namespace {

struct Agreement {
  Shape shape;
  TensorOptions options;
};

Agreement agree(Formula formula, std::initializer_list<Operand> operands) {
  const Tensor* first = nullptr;
  Shape shape;
  const Operand* values = operands.begin() + (formula == Formula::where ? 1 : 0);
  for (const Operand& operand : operands) {
    if (operand.tensor == nullptr) continue;
    require_defined(*operand.tensor, "an input");
    shape = broadcast_shapes(shape, operand.tensor->shape());
    if (&operand < values) continue;
    if (first == nullptr) first = operand.tensor;
    require_alike(*first, "one input", *operand.tensor, "another");
  }
  if (first == nullptr) fail("an input must be a tensor");
  if (needs_real_numbers(formula)) require_float(*first, "the input");
  for (const Operand& operand : operands) {
    if (operand.tensor == nullptr && !is_floating_point(first->dtype()))
      require_representable(operand.number, first->dtype());
  }
  return {shape, first->options()};
}

/// The usual case, in which nothing needs a check or a broadcast: floats of one shape, dtype and device. Else null.
const TensorImpl* common_layout(std::initializer_list<Operand> operands) {
  const TensorImpl* first = nullptr;
  for (const Operand& operand : operands) {
    if (operand.tensor == nullptr) continue;
    if (!operand.tensor->defined()) return nullptr;
    const TensorImpl& x = impl(*operand.tensor);
    if (first == nullptr) first = &x;
    if (x.options.dtype != first->options.dtype || x.options.device != first->options.device ||
        (&x != first && x.shape != first->shape))
      return nullptr;
  }
  return first != nullptr && is_floating_point(first->options.dtype) ? first : nullptr;
}

/// Whether float32 would make one of the numbers infinite, or lose its digits. The op then computes in float64.
bool exceeds_float32(std::initializer_list<Operand> operands) {
  for (const Operand& operand : operands) {
    if (operand.number != 0 && !std::isnormal(static_cast<float>(operand.number)) && std::isfinite(operand.number))
      return true;
  }
  return false;
}

/// Arithmetic on single numbers in the CPU's memory, which a kernel would take longer to set up than to do.
template <class N>
void evaluate_one(const TensorImpl& out, Formula formula, std::initializer_list<Operand> operands) {
  const auto element = [](const TensorImpl& x) -> N& { return reinterpret_cast<N*>(x.storage->data())[x.offset]; };
  const auto pick = [](bool test, N yes, N no) { return test ? yes : no; };
  const auto floored = [](N x, N y) { return LACUNA_FLOORED(x, y); };
  std::array<N, MapLayout::kMostInputs> inputs{};
  std::ranges::transform(operands, inputs.begin(), [&](const Operand& operand) {
    return operand.tensor == nullptr ? convert<N>(operand.number) : element(impl(*operand.tensor));
  });
  const auto [a, b, c] = inputs;
#define LACUNA_CASE(name, expression) \
  case Formula::name: element(out) = (expression); break;
  switch (formula) {
    LACUNA_EXACT_FORMULAS(LACUNA_CASE)
    default: break;
  }
#undef LACUNA_CASE
}

void run(const Tensor& out, Formula formula, std::initializer_list<Operand> operands, DType dtype) {
  if (exceeds_float32(operands)) dtype = DType::f64;
  mark_numbers({static_cast<double>(formula), static_cast<double>(dtype)});
  if (impl(out).numel > 0)
    kernels<FormulaKernels>(impl(out).options.device).evaluate(formula, MapLayout(out, operands), dtype);
}

}  // namespace

Tensor evaluate(Formula formula, std::initializer_list<Operand> operands, std::optional<DType> result) {
  if (const TensorImpl* like = is_tracing() ? nullptr : common_layout(operands)) {
    Tensor out = allocate(like->shape, like->numel, {result.value_or(like->options.dtype), like->options.device});
    const DType dtype = like->options.dtype;
    if (like->numel == 1 && like->options.device.is_cpu() && dtype == compute_dtype(dtype) && !result &&
        !needs_real_numbers(formula) && !exceeds_float32(operands))
      with_real_type(dtype, [&]<class T>() { evaluate_one<T>(impl(out), formula, operands); });
    else
      run(out, formula, operands, dtype);
    return out;
  }
  const auto [shape, options] = agree(formula, operands);
  const TensorOptions of_result(result.value_or(options.dtype), options.device);
  if (OpTracer* tracer = tracer_for(shape.numel()))
    return tracer->apply(formula, operands, exceeds_float32(operands) ? DType::f64 : options.dtype, shape, of_result);
  Tensor out = empty(shape, of_result);
  run(out, formula, operands, options.dtype);
  return out;
}

void evaluate_into(const Tensor& target, Formula formula, std::initializer_list<Operand> operands) {
  run(target, formula, operands, agree(formula, operands).options.dtype);
}

Tensor sum_to(const Tensor& gradient, const Shape& shape) {
  if (gradient.shape() == shape) return gradient;
  Dims spread;
  for (int dim = -gradient.dim(); dim < 0; ++dim) {
    if (dim < -static_cast<int>(shape.size()) || shape[dim] != gradient.size(dim)) spread.push_back(dim);
  }
  return reshape(sum(gradient, spread), shape);
}

}  // namespace lacuna::detail
