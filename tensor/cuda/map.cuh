#pragma once

#include "lacuna/tensor/cuda/early_launch.cuh"
#include "lacuna/tensor/detail/map_layout.h"

// The elementwise kernels. In the general one dtypes and strides are run-time values, since templates on them would
// multiply the kernels. The commonest cases have kernels of their own, which take fewer instructions.

namespace lacuna::detail::cuda {

template <class Body>
__device__ void with_element_type(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::f64: return body(double{});
    case DType::f32: return body(float{});
    case DType::f16: return body(__half{});
    case DType::bf16: return body(__nv_bfloat16{});
    case DType::i64: return body(int64_t{});
    case DType::i32: return body(int32_t{});
    case DType::u8: return body(std::uint8_t{});
    case DType::boolean: return body(bool{});
  }
}

inline constexpr int kMapPack = 8;

/// How many elements a thread of the general kernel takes.
template <class T>
inline constexpr int kMapShare = std::is_same_v<T, float> ? kMapPack
                                 : std::is_integral_v<T>  ? 4
                                                          : 2;

/// A pack's bytes, for elements of up to 4. Nothing waits for them yet, so all the inputs' loads are in flight at once.
__device__ inline Pack<unsigned, kMapPack> load_bytes(const MapLayout::Array& array, int64_t offset) {
  const auto size = static_cast<int>(element_size(array.dtype));
  const char* from = static_cast<const char*>(array.data) + offset * size;
  Pack<unsigned, kMapPack> words{};
  if (size == 1) *reinterpret_cast<uint2*>(&words) = *reinterpret_cast<const uint2*>(from);
  if (size > 1) reinterpret_cast<uint4*>(&words)[0] = reinterpret_cast<const uint4*>(from)[0];
  if (size > 2) reinterpret_cast<uint4*>(&words)[1] = reinterpret_cast<const uint4*>(from)[1];
  return words;
}

/// Each thread takes some elements of a row, which runs along dimension 0.
struct Sharing {
  int64_t tasks;
  /// They are neighbours. Otherwise they lie as far apart as a row has threads, so that a warp's loads are neighbours.
  bool packs;
  bool interleaves;  ///< Neighbouring threads take neighbours along dimension 1.
};

/// `function(a, b, c)` takes and returns packs.
template <class T, class Function>
__global__ void __launch_bounds__(kThreads, 3)
    map_kernel(const __grid_constant__ MapLayout layout, Function function, Sharing sharing) {
  wait_for_earlier_kernels();
  constexpr int kInputs = MapLayout::kMostInputs, kCount = kMapShare<T>;
  const bool packs = sharing.packs;
  const int64_t per_row = ceil_div(layout.sizes[0], kCount), spacing = packs ? 1 : per_row;
  for (int64_t task = thread_index(); task < sharing.tasks; task += thread_count()) {
    int64_t rest = task, offsets[1 + kInputs];
    const int64_t place = sharing.interleaves ? take_digit(rest, layout.sizes[1]) : 0;
    const int64_t column = (layout.rank == 1 ? rest : take_digit(rest, per_row)) * (packs ? kCount : 1);
#pragma unroll
    for (int i = 0; i <= kInputs; ++i)
      offsets[i] = column * layout.arrays[i].strides[0] + place * layout.arrays[i].strides[1];
    for (int dim = sharing.interleaves ? 2 : 1; dim < layout.rank; ++dim) {
      const int64_t index = dim + 1 == layout.rank ? rest : take_digit(rest, layout.sizes[dim]);
#pragma unroll
      for (int i = 0; i <= kInputs; ++i) offsets[i] += index * layout.arrays[i].strides[dim];
    }
    int count = kCount;
    for (int64_t last = column + (kCount - 1) * spacing; last >= layout.sizes[0]; last -= spacing) --count;
    const auto is_packed = [&](int i) {
      const MapLayout::Array& array = layout.arrays[i];
      const auto address = reinterpret_cast<std::uintptr_t>(array.data) + offsets[i];
      return kCount == kMapPack && packs && count == kCount && array.strides[0] == 1 && address % kMapPack == 0;
    };

    Pack<unsigned, kMapPack> bytes[kInputs];
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      if (is_packed(1 + i)) bytes[i] = load_bytes(layout.arrays[1 + i], offsets[1 + i]);
    }
    Pack<T, kCount> inputs[kInputs];
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      const MapLayout::Array& array = layout.arrays[1 + i];
      for (T& value : inputs[i].values) value = convert<T>(array.number);
      if (array.data == nullptr) continue;
      with_element_type(array.dtype, [&]<class Element>(Element) {
        if constexpr (kCount == kMapPack && sizeof(Element) <= 4) {
          if (is_packed(1 + i))
            return void(inputs[i] = reinterpret_cast<const Pack<Element, kCount>&>(bytes[i]).template as<T>());
        }
        const Element* from = static_cast<const Element*>(array.data) + offsets[1 + i];
        const int64_t step = spacing * array.strides[0];
        if (step == 0) {
          for (T& value : inputs[i].values) value = convert_element<T>(*from);
          return;
        }
        Pack<Element, kCount> loaded{};
#pragma unroll
        for (int k = 0; k < kCount; ++k, from += step) {
          if (k < count) loaded[k] = *from;
        }
        inputs[i] = loaded.template as<T>();
      });
    }
    const Pack<T, kCount> results = function(inputs[0], inputs[1], inputs[2]);
    with_element_type(layout.arrays[0].dtype, [&]<class Element>(Element) {
      Element* to = static_cast<Element*>(layout.arrays[0].data) + offsets[0];
      if (is_packed(0)) return store_pack(to, results);
      const int64_t step = spacing * layout.arrays[0].strides[0];
#pragma unroll
      for (int k = 0; k < kCount; ++k, to += step) {
        if (k < count) *to = convert_element<Element>(results[k]);
      }
    });
  }
}

/// Contiguous inputs of one dtype, or numbers.
struct FlatArrays {
  void* out;
  const void* inputs[MapLayout::kMostInputs];
  float numbers[MapLayout::kMostInputs];
  int64_t count;
};

/// The bounds keep the most demanding formula from costing all the others a block on each multiprocessor.
/// A pack of float32 takes two stores. With kParts of 2 its halves lie apart, so that each store fills its sectors.
template <class Out, class In, int kParts, class Function>
__global__ void __launch_bounds__(kThreads, 4) flat_kernel(FlatArrays arrays, Function function) {
  wait_for_earlier_kernels();
  constexpr int kInputs = MapLayout::kMostInputs, kPart = kMapPack / kParts;
  for (int64_t at = thread_index() * kMapPack; at < arrays.count; at += thread_count() * kMapPack) {
    const bool splits = kParts > 1 && (at | (kWarp * kMapPack - 1)) < arrays.count;
    const int64_t first = splits ? at - threadIdx.x % kWarp * kPart : at;
    const int apart = splits ? kWarp * kPart : kPart;
    Pack<In, kPart> loaded[kInputs][kParts];
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      if (arrays.inputs[i] == nullptr) continue;
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        loaded[i][part] = load_raw<kPart>(static_cast<const In*>(arrays.inputs[i]) + first + part * apart);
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
      if (arrays.inputs[i] == nullptr) continue;
#pragma unroll
      for (int k = 0; k < kMapPack; ++k) inputs[i][k] = convert_element<float>(loaded[i][k / kPart][k % kPart]);
    }
    const Pack<float, kMapPack> results = function(inputs[0], inputs[1], inputs[2]);
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      store_pack(static_cast<Out*>(arrays.out) + first + part * apart,
                 reinterpret_cast<const Pack<float, kPart>*>(&results)[part]);
  }
}

/// For two inputs at most, of the output's dtype, in fewer than 2^32 packs. In 16 bits, the general kernel's
/// instructions take longer than memory does.
template <class Element, class Function>
__global__ void strided_kernel(const __grid_constant__ MapLayout layout, Function function) {
  wait_for_earlier_kernels();
  if (thread_index() >= layout.numel / kMapPack) return;
  auto rest = static_cast<unsigned>(thread_index());
  int64_t offsets[3] = {};
  for (int dim = 0; dim < layout.rank; ++dim) {
    const auto size = static_cast<unsigned>(dim == 0 ? layout.sizes[0] / kMapPack : layout.sizes[dim]);
    const unsigned above = dim + 1 == layout.rank ? 0 : rest / size, index = rest - above * size;
    rest = above;
#pragma unroll
    for (int i = 0; i < 3; ++i) offsets[i] += index * (layout.arrays[i].strides[dim] * (dim == 0 ? kMapPack : 1));
  }
  Pack<Element, kMapPack> loaded[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const auto* from = static_cast<const Element*>(layout.arrays[1 + i].data);
    if (layout.arrays[1 + i].strides[0] != 0) loaded[i] = load_raw<kMapPack>(from + offsets[1 + i]);
  }
  Pack<float, kMapPack> inputs[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const MapLayout::Array& array = layout.arrays[1 + i];
    if (array.strides[0] != 0) {
      inputs[i] = loaded[i].template as<float>();
      continue;
    }
    const float repeated = array.data == nullptr
                               ? convert<float>(array.number)
                               : convert_element<float>(static_cast<const Element*>(array.data)[offsets[1 + i]]);
    for (float& value : inputs[i].values) value = repeated;
  }
  store_pack(static_cast<Element*>(layout.arrays[0].data) + offsets[0], function(inputs[0], inputs[1], inputs[1]));
}

/// Which of those kernels a function gets. All get the flat ones whose arrays have one dtype, and all but a costly one
/// the strided ones in 16 bits. A copy also gets flat ones that convert, and a test those that write booleans.
enum class MapKind { costly, cheap, copy, test };

/// The whole packs of a layout that moves in them. Returns false if it suits neither kernel.
template <MapKind kKind, class Function>
bool map_typed(const MapLayout& layout, Function function) {
  FlatArrays arrays{layout.arrays[0].data, {}, {}, layout.numel / kMapPack * kMapPack};
  const DType out = layout.arrays[0].dtype, in = layout.arrays[layout.arrays[1].data == nullptr ? 2 : 1].dtype;
  bool is_flat = layout.rank == 1;
  for (int i = 0; i < layout.input_count; ++i) {
    const MapLayout::Array& input = layout.arrays[1 + i];
    if (input.data != nullptr && input.dtype != in) return false;
    is_flat = is_flat && (input.data == nullptr || input.strides[0] != 0);
    arrays.inputs[i] = input.data, arrays.numbers[i] = convert<float>(input.number);
  }
  const auto with_type = [](DType dtype, const auto& body) {
    if (dtype == DType::f32) return body(float{});
    return dtype == DType::bf16 ? body(__nv_bfloat16{}) : dtype == DType::f16 && body(__half{});
  };
  const Grid grid = Grid::of_threads(arrays.count / kMapPack);
  return with_type(in, [&]<class In>(In) {
    if constexpr (kKind != MapKind::costly && kIsHalf<In>) {
      if (!is_flat && out == in && layout.input_count <= 2 && arrays.count == layout.numel &&
          layout.numel / kMapPack <= UINT32_MAX)
        return launch_early(strided_kernel<In, Function>, grid, layout, function), true;
    }
    const auto run = [&]<class Out>(Out) {
      constexpr int kParts = kKind == MapKind::copy && sizeof(Out) == 4 ? 2 : 1;
      if (is_flat) launch_early(flat_kernel<Out, In, kParts, Function>, grid, arrays, function);
      return is_flat;
    };
    if constexpr (kKind == MapKind::test) {
      if (out == DType::boolean) return run(bool{});
    }
    if constexpr (kKind == MapKind::copy)
      return with_type(out, run);
    else
      return out == in && run(In{});
  });
}

inline bool moves_in_packs(const MapLayout& layout, int count) {
  if (layout.rank > 1 && layout.sizes[0] % count != 0) return false;
  for (int i = 0; i <= layout.input_count; ++i) {
    const MapLayout::Array& array = layout.arrays[i];
    // The kernel itself sees where a mask is not aligned.
    if (i > 0 && (array.strides[0] == 0 || (array.strides[0] == 1 && element_size(array.dtype) == 1))) continue;
    if (array.strides[0] != 1 || !is_aligned(array.data) || (i > 0 && element_size(array.dtype) > 4)) return false;
    for (int dim = 1; dim < layout.rank; ++dim) {
      if (array.strides[dim] % count != 0) return false;
    }
  }
  return true;
}

template <class T, MapKind kKind, class Function>
void map(MapLayout layout, Function function) {
  constexpr int64_t kWorthTwoLaunches = 1 << 21;
  bool packs = false;
  if constexpr (std::is_same_v<T, float>) {
    packs = moves_in_packs(layout, kMapPack);
    const int64_t left = layout.numel % kMapPack;
    if (packs && (left == 0 || layout.numel > kWorthTwoLaunches) && map_typed<kKind>(layout, function)) {
      if (left == 0) return;
      for (MapLayout::Array& array : layout.arrays) {
        if (array.data != nullptr)
          array.data = static_cast<char*>(array.data) + (layout.numel - left) * element_size(array.dtype);
      }
      layout.sizes[0] = layout.numel = left;
    }
  }
  // Short rows would leave a thread little to do, so it takes its elements from several.
  const bool interleaves = !packs && layout.rank > 1 && layout.sizes[0] < std::min<int64_t>(2 * kWarp, layout.sizes[1]);
  if (interleaves) {
    std::swap(layout.sizes[0], layout.sizes[1]);
    for (MapLayout::Array& array : layout.arrays) std::swap(array.strides[0], array.strides[1]);
  }
  const int64_t tasks = layout.numel / layout.sizes[0] * ceil_div(layout.sizes[0], kMapShare<T>);
  launch_early(map_kernel<T, Function>, Grid::of_threads(tasks), layout, function, Sharing{tasks, packs, interleaves});
}

/// Calls `body.operator()<T>()` with the type that holds elements of this dtype in those kernels.
template <class Body>
void with_mapped_type(DType dtype, const Body& body) {
  with_compute_type(dtype == DType::boolean ? DType::f32 : dtype, body);
}

}  // namespace lacuna::detail::cuda
