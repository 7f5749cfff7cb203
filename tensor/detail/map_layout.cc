#include "lacuna/tensor/detail/map_layout.h"

#include <algorithm>

#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna::detail {

MapLayout::MapLayout(const Tensor& output, std::initializer_list<Operand> operands) : numel(output.numel()) {
  std::array<const TensorImpl*, 1 + kMostInputs> impls{&impl(output)};
  arrays[0].data = output.data_ptr();
  arrays[0].dtype = output.dtype();
  for (const Operand& operand : operands) {
    Array& array = arrays[++input_count];
    array.number = operand.number;
    if (operand.tensor == nullptr) continue;
    impls[input_count] = &impl(*operand.tensor);
    array.data = operand.tensor->data_ptr();
    array.dtype = operand.tensor->dtype();
  }

  // Dimensions count from the end, as broadcasting aligns them.
  const TensorImpl& out = *impls[0];
  std::array<int, kMaxRank> order{};
  int long_dims = 0;
  for (int dim = -1; dim >= -output.dim(); --dim) {
    if (out.shape[dim] == 1) continue;
    int at = long_dims++;
    for (; at > 0 && out.strides[order[at - 1]] > out.strides[dim]; --at) order[at] = order[at - 1];
    order[at] = dim;
  }

  for (int at = 0; at < long_dims; ++at) {
    const int dim = order[at];
    bool continues = rank > 0;
    for (int i = 0; i <= input_count; ++i) {
      const TensorImpl* x = impls[i];
      const bool varies = x != nullptr && dim >= -static_cast<int>(x->shape.size()) && x->shape[dim] != 1;
      auto& strides = arrays[i].strides;
      strides[rank] = varies ? x->strides[dim] : 0;
      continues = continues && strides[rank] == strides[rank - 1] * sizes[rank - 1];
    }
    if (continues) {
      sizes[rank - 1] *= out.shape[dim];
    } else {
      sizes[rank++] = out.shape[dim];
    }
  }
  if (rank == 0) sizes[rank++] = 1;
}

}  // namespace lacuna::detail
