#include "lacuna/tensor/detail/map_layout.h"

#include "lacuna/tensor/detail/tensor_impl.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna::detail {

MapLayout::MapLayout(const Tensor& output, std::initializer_list<Operand> operands) : numel(impl(output).numel) {
  for (Array& array : arrays) {
    array.data = nullptr, array.number = 0, array.dtype = DType::f64;
    array.strides[0] = array.strides[1] = 0;
  }
  sizes[0] = sizes[1] = 0;
  std::array<const TensorImpl*, 1 + kMostInputs> impls{};
  const auto describe = [&](const Tensor& x) {
    impls[input_count] = &impl(x);
    arrays[input_count].data = x.data_ptr();
    arrays[input_count].dtype = impl(x).options.dtype;
  };
  describe(output);
  for (const Operand& operand : operands) {
    arrays[++input_count].number = operand.number;
    operand.tensor != nullptr ? describe(*operand.tensor) : mark_numbers({operand.number});
  }

  // Dimensions count from the end, as broadcasting aligns them.
  const TensorImpl& out = *impls[0];
  std::array<int, kMaxRank> order{};
  int long_dims = 0;
  for (int dim = -1; dim >= -static_cast<int>(out.shape.size()); --dim) {
    if (out.shape[dim] == 1) continue;
    int at = long_dims++;
    for (; at > 0 && out.strides[order[at - 1]] > out.strides[dim]; --at) order[at] = order[at - 1];
    order[at] = dim;
  }

  for (int at = 0; at < long_dims; ++at) {
    const int dim = order[at];
    bool continues = rank > 0;
    for (int i = 0; i <= kMostInputs; ++i) {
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
