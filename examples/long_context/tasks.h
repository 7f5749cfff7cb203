#pragma once

#include <lacuna/lacuna.h>

namespace long_context {

using namespace lacuna;
using std::int64_t;

/// Tokens [batch, length], and the right answers [batch, asked] at the last of them.
struct Batch {
  Tensor tokens, answers;
};

/// The recall task has so many different keys, values and fillers each.
inline constexpr int kKinds = 64, kPairs = 16;

/// Random fillers with pairs of a key and its value spread among them, and then the keys again in another order.
inline Batch recall_batch(int64_t batch, int64_t length, Generator& generator, Device device) {
  const auto below = [&](int64_t end, int64_t count) {
    return randint(0, end, {batch, count}, generator, {DType::i64, device});
  };
  const auto distinct_below = [&](int64_t end) { return topk(rand({batch, end}, generator, device), kPairs).indices; };
  const Tensor keys = distinct_below(kKinds) + kKinds, values = below(kKinds, kPairs) + 2 * kKinds;
  const int64_t body = length - kPairs, spacing = body / kPairs;
  const Tensor places = arange(0, kPairs * spacing, spacing, {DType::i64, device}) + below(spacing - 1, kPairs);
  const Tensor pairs =
      scatter_add(zeros({batch, body}, keys.options()), 1, cat({places, places + 1}, 1), cat({keys, values}, 1));
  const Tensor order = distinct_below(kPairs);
  return {cat({where(pairs > 0, pairs, below(kKinds, body)), gather(keys, 1, order)}, 1), gather(values, 1, order)};
}

/// Random stretches of a text, in which each byte's answer is the next.
inline Batch text_batch(const Tensor& text, int64_t batch, int64_t length, Generator& generator) {
  const Tensor places =
      randint(0, text.numel() - length, {batch, 1}, generator, text.options()) + arange(length + 1, text.options());
  const Tensor bytes = reshape(index_select(text, 0, flatten(places)), places.shape());
  return {slice(bytes, 1, 0, length), slice(bytes, 1, 1, length + 1)};
}

}  // namespace long_context
