#pragma once

#include <functional>
#include <vector>

#include "lacuna/engine/detail/annotation.h"
#include "lacuna/sparse/tensors.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna::detail {

/// What a tape's pictures show of a sparse op.
struct PatternAnnotation : Annotation {
  /// Finds the attention weights again from what the node saved.
  using Weights = std::function<CsrTensor(const std::vector<Tensor>& saved)>;

  PatternAnnotation(const Pattern& used, Weights found) : pattern(used), weights(std::move(found)) {}

  Pattern pattern;
  Weights weights;
};

/// For what record() has just returned.
template <class Kernel>
Tensor annotated(const Tensor& out, const Kernel& kernel, const Pattern& pattern,
                 PatternAnnotation::Weights weights = {}) {
  if (out.requires_grad()) {
    auto annotation = std::make_shared<PatternAnnotation>(pattern, std::move(weights));
    annotation->kernel = text(kernel);
    annotate(out, std::move(annotation));
  }
  return out;
}

}  // namespace lacuna::detail
