#include "lacuna/tensor/dtype.h"

#include <array>
#include <ostream>

namespace lacuna {

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  static constexpr std::array kNames{"f64", "f32", "f16", "bf16", "i64", "i32", "u8", "boolean"};
  return stream << kNames.at(static_cast<std::size_t>(dtype));
}

}  // namespace lacuna
