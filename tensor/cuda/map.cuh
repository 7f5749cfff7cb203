#pragma once

#include "lacuna/tensor/cuda/early_launch.cuh"
#include "lacuna/tensor/detail/map_layout.h"

// The elementwise kernels. In the general one dtypes are run-time values, since templates on them would multiply the
// kernels. But then each operand's load waits for the one before, so the commonest case has a kernel of its own.

namespace lacuna::detail::cuda {

template <class Body>
__device__ void with_element_type(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::f64: return body(double{});
    case DType::f32: return body(float{});
    case DType::f16: return body(__half{});
    case DType::bf16: return body(__nv_bfloat16{});
    case DType::i64: return body(int64_t{});
    case DType::i32: return body(std::int32_t{});
    case DType::u8: return body(std::uint8_t{});
    case DType::boolean: return body(bool{});
  }
}

template <class T, int kCount>
__device__ Pack<T, kCount> load_operand(const MapLayout::Array& array, int64_t offset) {
  Pack<T, kCount> pack;
  T repeated = convert<T>(array.number);
  const bool varies = kCount > 1 && array.strides[0] != 0;
  if (array.data != nullptr) {
    with_element_type(array.dtype, [&]<class Element>(Element) {
      const Element* from = static_cast<const Element*>(array.data) + offset;
      if (varies) {
        pack = load_raw<kCount>(from).template as<T>();
      } else {
        repeated = convert_element<T>(*from);
      }
    });
  }
  if (varies) return pack;
#pragma unroll
  for (int i = 0; i < kCount; ++i) pack[i] = repeated;
  return pack;
}

/// Each thread maps kCount neighbouring elements with `function(a, b, c)`, which takes and returns packs.
template <class T, int kCount, class Function>
__global__ void map_kernel(const __grid_constant__ MapLayout layout, Function function, int64_t begin, int64_t end) {
  wait_for_earlier_kernels();
  constexpr int kArrays = 1 + MapLayout::kMostInputs;
  for (int64_t position = begin + thread_index() * kCount; position < end; position += thread_count() * kCount) {
    int64_t offsets[kArrays] = {};
    int64_t rest = position;
    for (int dim = 0; dim < layout.rank; ++dim) {
      const int64_t index = dim + 1 == layout.rank ? rest : take_digit(rest, layout.sizes[dim]);
#pragma unroll
      for (int i = 0; i < kArrays; ++i) offsets[i] += index * layout.arrays[i].strides[dim];
    }
    Pack<T, kCount> inputs[kArrays - 1] = {};
#pragma unroll
    for (int i = 1; i < kArrays; ++i) {
      if (i <= layout.input_count) inputs[i - 1] = load_operand<T, kCount>(layout.arrays[i], offsets[i]);
    }
    const Pack<T, kCount> results = function(inputs[0], inputs[1], inputs[2]);
    with_element_type(layout.arrays[0].dtype, [&]<class Element>(Element) {
      store_pack(static_cast<Element*>(layout.arrays[0].data) + offsets[0], results);
    });
  }
}

inline constexpr int kMapPack = 8;

/// Contiguous inputs of one dtype, or numbers.
struct FlatArrays {
  void* out;
  const void* inputs[MapLayout::kMostInputs];
  float numbers[MapLayout::kMostInputs];
  int64_t count;
};

/// The bounds keep the most demanding formula from costing all the others a block on each multiprocessor.
template <class Out, class In, class Function>
__global__ void __launch_bounds__(kThreads, 4) flat_kernel(FlatArrays arrays, Function function) {
  wait_for_earlier_kernels();
  constexpr int kInputs = MapLayout::kMostInputs;
  for (int64_t at = thread_index() * kMapPack; at < arrays.count; at += thread_count() * kMapPack) {
    Pack<In, kMapPack> loaded[kInputs];
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      if (arrays.inputs[i] != nullptr) loaded[i] = load_raw<kMapPack>(static_cast<const In*>(arrays.inputs[i]) + at);
    }
    // While threads work out a long formula, none of their loads is in flight, so they fetch for a later block.
    constexpr int64_t kAhead = 1 << 20;
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      if (arrays.inputs[i] != nullptr && at + kAhead < arrays.count)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const In*>(arrays.inputs[i]) + at + kAhead));
    }
    Pack<float, kMapPack> inputs[kInputs];
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      for (float& value : inputs[i].values) value = arrays.numbers[i];
      if (arrays.inputs[i] != nullptr) inputs[i] = loaded[i].template as<float>();
    }
    store_pack(static_cast<Out*>(arrays.out) + at, function(inputs[0], inputs[1], inputs[2]));
  }
}

/// For a layout that moves in packs. Returns false if it does not suit that kernel.
template <bool kConverts, class Function>
bool map_flat(const MapLayout& layout, Function function, int64_t count) {
  FlatArrays arrays{layout.arrays[0].data, {}, {}, count};
  const DType out = layout.arrays[0].dtype, in = kConverts ? layout.arrays[1].dtype : out;
  for (int i = 0; i < layout.input_count; ++i) {
    const MapLayout::Array& input = layout.arrays[1 + i];
    if (input.data != nullptr && (input.dtype != in || input.strides[0] == 0)) return false;
    arrays.inputs[i] = input.data, arrays.numbers[i] = convert<float>(input.number);
  }
  const auto with_type = [](DType dtype, const auto& body) {
    if (dtype == DType::f32) return body(float{});
    return dtype == DType::bf16 ? body(__nv_bfloat16{}) : dtype == DType::f16 && body(__half{});
  };
  return layout.rank == 1 && with_type(out, [&]<class Out>(Out) {
           return with_type(in, [&]<class In>(In) {
             launch_early(flat_kernel<Out, std::conditional_t<kConverts, In, Out>, Function>,
                          Grid::of_threads(count / kMapPack), arrays, function);
             return true;
           });
         });
}

inline bool moves_in_packs(const MapLayout& layout, int count) {
  if (layout.rank > 1 && layout.sizes[0] % count != 0) return false;
  for (int i = 0; i <= layout.input_count; ++i) {
    const MapLayout::Array& array = layout.arrays[i];
    if (i > 0 && array.strides[0] == 0) continue;
    if (array.strides[0] != 1 || !is_aligned(array.data)) return false;
    for (int dim = 1; dim < layout.rank; ++dim) {
      if (array.strides[dim] % count != 0) return false;
    }
  }
  return true;
}

/// kConverts is for a copy, whose input often has another dtype.
template <class T, bool kConverts = false, class Function>
void map(const MapLayout& layout, Function function) {
  int64_t done = 0;
  if constexpr (std::is_same_v<T, float>) {
    if (layout.numel >= kMapPack && moves_in_packs(layout, kMapPack)) {
      done = layout.numel / kMapPack * kMapPack;
      if (!map_flat<kConverts>(layout, function, done))
        launch_early(map_kernel<T, kMapPack, Function>, Grid::of_threads(done / kMapPack), layout, function, int64_t{0},
                     done);
    }
  }
  if (done == layout.numel) return;
  launch_early(map_kernel<T, 1, Function>, Grid::of_threads(layout.numel - done), layout, function, done, layout.numel);
}

}  // namespace lacuna::detail::cuda
