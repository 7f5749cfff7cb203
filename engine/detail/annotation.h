#pragma once

#include <memory>
#include <string>

#include "lacuna/tensor/tensor.h"

namespace lacuna::detail {

/// What an op tells about its node, for tables and pictures.
struct Annotation {
  virtual ~Annotation() = default;
  std::string kernel;
};

/// For a tensor that record() has just returned, and that requires a gradient.
void annotate(const Tensor& out, std::shared_ptr<const Annotation> annotation);

}  // namespace lacuna::detail
