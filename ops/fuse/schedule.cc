#include <algorithm>
#include <bit>
#include <ostream>

#include "lacuna/ops/fuse/source.h"
#include "lacuna/ops/fuse/stages.h"
#include "lacuna/tensor/detail/branches.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna::detail::fusion {
namespace {

void run(Kernel kernel, const std::vector<ValuePtr>& values) {
  const Device device = values[0]->options.device;
  const FusedKernels& back_end = kernels<FusedKernels>(device);
  const auto [parts, chunks] = back_end.split(kernel);
  std::vector<Tensor> results;
  for (Instruction& instruction : kernel.body) {
    mark_numbers({static_cast<double>(instruction.formula), std::bit_cast<double>(instruction.bits),
                  static_cast<double>(instruction.at.offset)});
    if (instruction.kind != Instruction::Kind::store && instruction.kind != Instruction::Kind::accumulate) continue;
    const Value& value = *values[results.size()];
    const Shape shape = instruction.kind == Instruction::Kind::store ? Shape(1, 1, value.shape.numel())
                        : instruction.per_row                        ? Shape(kernel.outer, parts * chunks, 1)
                                                                     : Shape(kernel.outer, parts, kernel.columns);
    instruction.data = results.emplace_back(empty(shape, value.options)).data_ptr();
  }
  if (kernel_printer != nullptr) *kernel_printer << write_source(kernel).text;
  back_end.run(kernel);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto finish = [&] {
      results[i] = kernels<ReduceKernels>(device).reduce(values[i]->how, results[i]).tensor();
    };
    if (results[i].size(1) > 1) beside(finish);
    Promise::keep(*values[i], results[i]);
  }
}

}  // namespace

void compute(std::vector<ValuePtr> wanted) {
  const Override untraced(current_tracer(), nullptr);
  // A sum over many rows, such as a weight's gradient, is complete only when its kernel ends. Wanting those from the
  // start lets them share that kernel with the other results.
  for (const ValuePtr& value : values_behind(wanted)) {
    if (value->accumulates() && std::ranges::count(wanted, value) == 0) wanted.push_back(value);
  }
  while (!wanted.empty()) std::apply(run, lower_next(wanted));
}

}  // namespace lacuna::detail::fusion
