#pragma once

#include <iosfwd>
#include <optional>

#include "lacuna/sparse/block_pattern.h"
#include "lacuna/sparse/pattern.h"
#include "lacuna/sparse/tensors.h"
#include "lacuna/tensor/call.h"

namespace lacuna {

enum class AttentionKernel {
  automatic,
  rows,     ///< Visits the entries one by one: any dtype, width and device.
  tiles16,  ///< Tile kernels skip absent tiles. CPU: all dtypes but f64. GPU: f16 and bf16, widths up to 128.
  tiles32,
  tiles64,  ///< On a GPU, Hopper only.
  mixed,    ///< Well-filled tiles go to a tile kernel, and the other entries to the row kernel.
};

std::ostream& operator<<(std::ostream& stream, AttentionKernel kernel);

/// Biases have q's dtype, or are float32 beside 16-bit inputs. They may be learned.
struct AttentionOptions {
  std::optional<double> scale = {};  ///< 1 / sqrt(D) if absent.
  Tensor bias = {};  ///< Added to the scaled scores; broadcasts to [..., H, M, N] without being expanded.
  /// One value for each entry of the pattern, added likewise. It broadcasts to [..., H, nnz], or is [nnz] if the
  /// pattern has leading dimensions. Only the row kernel takes it.
  Tensor entry_bias = {};
  double dropout = 0;  ///< Of the attention weights.
  AttentionKernel kernel = AttentionKernel::automatic;
};

/// softmax(q k^T * scale + bias) v over the pairs in the pattern, as one node that never stores the scores.
///
/// q is [..., H, M, D], k is [..., Hk, N, D] and v is [..., Hk, N, Dv]; the result is [..., H, M, Dv]. Hk divides H,
/// and query head h uses key head h / (H / Hk). The pattern is [M, N], or has q's rank with 1s that broadcast.
/// A query with nothing to attend to gives zeros.
Tensor attention(const TensorArg& q, const Tensor& k, const Tensor& v, const Pattern& pattern,
                 const AttentionOptions& options = {});
Tensor attention(const TensorArg& q, const Tensor& k, const Tensor& v, const BlockPattern& pattern,
                 const AttentionOptions& options = {});
/// Over every pair.
Tensor attention(const TensorArg& q, const Tensor& k, const Tensor& v, const AttentionOptions& options = {});

/// The softmax that attention() applies to v, before dropout: [..., H, M, N] on the pattern. It is differentiable.
CsrTensor attention_weights(const TensorArg& q, const Tensor& k, const Pattern& pattern,
                            const AttentionOptions& options = {});

/// The kernel that attention() runs for these arguments. The choice follows the pattern's structure, never a timing.
AttentionKernel attention_kernel(const TensorArg& q, const Tensor& k, const Tensor& v, const Pattern& pattern,
                                 const AttentionOptions& options = {});

}  // namespace lacuna
