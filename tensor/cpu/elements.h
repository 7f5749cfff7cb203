#pragma once

#include <hwy/base.h>

#include <cstdint>

#include "lacuna/tensor/detail/portable.h"

// The C++ types of the dtypes, and conversions between them.

namespace lacuna::detail::cpu {

template <class Body>
void with_element_type(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::f64: return body.template operator()<double>();
    case DType::f32: return body.template operator()<float>();
    case DType::f16: return body.template operator()<hwy::float16_t>();
    case DType::bf16: return body.template operator()<hwy::bfloat16_t>();
    case DType::i64: return body.template operator()<int64_t>();
    case DType::i32: return body.template operator()<int32_t>();
    case DType::u8: return body.template operator()<std::uint8_t>();
    case DType::boolean: return body.template operator()<bool>();
  }
}

template <class To, class From>
To convert_element(From value) {
  if constexpr (hwy::IsSpecialFloat<From>()) {
    return convert_element<To>(hwy::ConvertScalarTo<float>(value));
  } else if constexpr (hwy::IsSpecialFloat<To>()) {
    return hwy::ConvertScalarTo<To>(static_cast<float>(value));
  } else {
    return convert<To>(value);
  }
}

template <class To, class From>
HWY_INLINE void convert_run(To* to, int64_t to_stride, const From* from, int64_t from_stride, int64_t count) {
  if constexpr (std::is_same_v<From, bool>) {  // Compilers vectorise loads of bytes, but not of booleans.
    convert_run(to, to_stride, reinterpret_cast<const std::uint8_t*>(from), from_stride, count);
  } else if (to_stride == 1 && from_stride == 0) {
    const To value = convert_element<To>(*from);
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] = value;
  } else if (to_stride == 1 && from_stride == 1) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i] = convert_element<To>(from[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * to_stride] = convert_element<To>(from[i * from_stride]);
  }
}

}  // namespace lacuna::detail::cpu
