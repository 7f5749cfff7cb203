#include "lacuna/sparse/attention/cpu/tiled_bias.h"

#include <algorithm>

#include "lacuna/tensor/cpu/parallel.h"

namespace lacuna::detail::cpu {

using std::int64_t;

/// Calls body(place in the copy, place in the bias).
template <class Body>
void TiledBias::for_elements(int64_t matrices, const Body& body) const {
  const int64_t queries = p_.q.rows, keys = p_.k.rows, tile = tile_, row_stride = p_.rule.bias.row_stride;
  parallel_for(matrices * bands_, keys * tile, [&](int64_t begin, int64_t end) {
    for (int64_t band = begin; band < end; ++band) {
      const int64_t top = band % bands_ * tile, start = band / bands_ * p_.rule.bias.matrix_stride + top * row_stride;
      for (int64_t key = 0; key < keys; ++key) {
        for (int64_t i = 0; i < std::min(tile, queries - top); ++i)
          body((band * keys + key) * tile + i, start + i * row_stride + key);
      }
    }
  });
}

TiledBias::TiledBias(const AttentionProblem& problem, Variant variant)
    : p_(problem), tile_(problem.route.tile), bands_(ceil_div(problem.q.rows, tile_)) {
  if (variant != Variant::staged) return;
  const PairTable& bias = problem.rule.bias;
  const Shape shape(bias.matrix.count(), bands_, problem.k.rows, tile_);
  values_ = Buffer::zeros(shape, DType::f32, Device::cpu());
  if (bias.grad != nullptr) gradient_ = Buffer::zeros({bias.copies, shape.numel()}, DType::f32, Device::cpu());
  for_elements(shape[0], [to = elements<float>(values_), from = static_cast<const float*>(bias.data)](
                             int64_t tiled, int64_t plain) { to[tiled] = from[plain]; });
}

const float* TiledBias::values(const Head& head, int64_t band) const {
  if (!values_.defined()) return nullptr;
  return elements<float>(values_) + (p_.rule.bias.matrix(head.flat) * bands_ + band) * p_.k.rows * tile_;
}

float* TiledBias::gradient(const Head& head, int64_t band) const {
  if (!gradient_.defined()) return nullptr;
  return elements<float>(gradient_) + p_.rule.bias.copy_of(head) * values_.numel() +
         (values(head, band) - elements<float>(values_));
}

void TiledBias::write_gradient() const {
  if (!gradient_.defined()) return;
  for_elements(p_.rule.bias.copies * values_.size(0),
               [to = static_cast<float*>(p_.rule.bias.grad), from = elements<float>(gradient_)](
                   int64_t tiled, int64_t plain) { to[plain] = from[tiled]; });
}

}  // namespace lacuna::detail::cpu
