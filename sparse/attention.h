#pragma once

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <optional>
#include <vector>

#include "lacuna/sparse/structure.h"
#include "lacuna/sparse/tensors.h"
#include "lacuna/tensor/call.h"

namespace lacuna {

enum class AttentionKernel {
  automatic,
  rows,     ///< Visits the entries one by one: any dtype, width and device.
  tiles16,  ///< Tile kernels skip absent tiles. They take no f64, and on a GPU f16 and bf16 up to width 128.
  tiles32,  ///< On a GPU it also takes f32.
  tiles64,  ///< On a GPU, Hopper only, and up to width 256.
  mixed,    ///< Well-filled tiles go to a tile kernel, and the other entries to the row kernel.
};

std::ostream& operator<<(std::ostream& stream, AttentionKernel kernel);

/// The pair that a score or product function is called for. Each member is one i64.
struct AttentionPair {
  Tensor batch;  ///< It runs through all the dimensions before the heads.
  Tensor head;   ///< Among the heads of q.
  Tensor query;  ///< The row, plus query_offset if that is given.
  Tensor key;
};

/// Query i stands at position p = i + query_offset. Its score for key j in head h is
///   cap(scale * q.k) + bias + entry_bias - alibi_slopes[h] * |j - p| + relative_bias[h, clamp(j - p, -R, R) + R]
/// The tensors but the mask have q's dtype, or are float32 beside 16-bit inputs. They may be learned. As a pattern
/// does, the mask and the biases have none of the dimensions [..., H], or all of them with 1s that broadcast.
struct AttentionOptions {
  std::optional<double> scale = {};  ///< 1 / sqrt(D) if absent.
  Tensor bias = {};  ///< Added to the scaled scores; broadcasts to [..., H, M, N] without being expanded.
  /// One value for each entry of the pattern, added likewise. It broadcasts to [..., H, nnz], or is [nnz] if the
  /// pattern has leading dimensions. Only the row kernel takes it, and a Selection does not.
  Tensor entry_bias = {};
  double dropout = 0;  ///< Of the attention weights.
  AttentionKernel kernel = AttentionKernel::automatic;
  /// Boolean, and true for the pairs of the pattern that may attend. It broadcasts to [..., H, M, N], as a padding mask
  /// [B, 1, 1, N] does.
  Tensor mask = {};
  double softcap = 0;         ///< cap(s) = softcap * tanh(s / softcap); 0 for no cap.
  Tensor alibi_slopes = {};   ///< [H]
  Tensor relative_bias = {};  ///< [H, 2R + 1]
  Tensor sinks = {};          ///< [H]: one more score in each row's softmax, whose value is zero.
  /// N - M if absent, so that the last query meets the last key. Distances on a slice of a pattern for which that is
  /// wrong are an Error without it.
  std::optional<std::int64_t> query_offset = {};

  // These two are written for one pair, in elementwise ops, casts and take(). Each is called once to trace it, and then
  // runs inside the kernels. Its arguments and its result are float32, or float64 for float64. What it reads may be
  // learned.

  /// Turns the score above into the one that the softmax gets.
  std::function<Tensor(const Tensor& score, const AttentionPair& at)> score = {};
  /// In place of q.k above, from one query [D] and one key [D] to a number. It may also reduce those, as with sum().
  /// Only the row kernel takes it.
  std::function<Tensor(const Tensor& q, const Tensor& k, const AttentionPair& at)> product = {};
};

struct AttentionResult {
  Tensor out;
  /// [..., H, M]: the log of each row's sum of exponentials, before dropout; -inf for a row with nothing to attend to.
  /// It is float32, or float64 for float64.
  Tensor lse;
};

/// softmax(scores) v over the pairs in the structure, as one node that never stores the scores.
///
/// q is [..., H, M, D], k is [..., Hk, N, D] and v is [..., Hk, N, Dv]; the result is [..., H, M, Dv]. Hk divides H,
/// and query head h uses key head h / (H / Hk). A pattern is [M, N], or has q's rank with 1s that broadcast.
/// A query with nothing to attend to gives zeros. What the structure or the mask hides has no effect, even if it is
/// NaN.
Tensor attention(const TensorArg& q, const Tensor& k, const Tensor& v, const AttentionStructure& structure,
                 const AttentionOptions& options = {});
/// Over every pair.
Tensor attention(const TensorArg& q, const Tensor& k, const Tensor& v, const AttentionOptions& options = {});

/// attention(), which also returns what merge_attention() needs. Both results are differentiable.
/// It needs query_offset with ALiBi, a relative bias or a causal selection.
AttentionResult attention_with_lse(const TensorArg& q, const Tensor& k, const Tensor& v,
                                   const AttentionStructure& structure, const AttentionOptions& options = {});
AttentionResult attention_with_lse(const TensorArg& q, const Tensor& k, const Tensor& v,
                                   const AttentionOptions& options = {});

/// From the same queries' attention over disjoint sets of keys, their attention over all of those keys.
AttentionResult merge_attention(const std::vector<AttentionResult>& parts);

/// The softmax that attention() applies to v, before dropout: [..., H, M, N] on the structure's pairs. It is
/// differentiable. A Selection makes it wait for a GPU.
CsrTensor attention_weights(const TensorArg& q, const Tensor& k, const AttentionStructure& structure,
                            const AttentionOptions& options = {});

/// The kernel that attention() runs for these arguments. The choice follows the pattern's structure, never a timing.
AttentionKernel attention_kernel(const TensorArg& q, const Tensor& k, const Tensor& v,
                                 const AttentionStructure& structure, const AttentionOptions& options = {});

}  // namespace lacuna
