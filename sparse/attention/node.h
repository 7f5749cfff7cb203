#pragma once

#include <string_view>

#include "lacuna/sparse/attention/call.h"
#include "lacuna/tensor/device.h"

namespace lacuna::detail {

struct NodeOptions {
  std::string_view name;
  bool with_lse = false;
  bool heads_last = false;  ///< q, k, v and the output are [..., rows, H, width].
};

/// Runs a call and puts it on the tape.
AttentionResult record_attention(const AttentionCall& call, const AttentionInputs& inputs, const NodeOptions& options);

/// Whether each instance of Hopper's one-pass kernel agrees with two passes on a small problem. The kernel works round
/// a fault of one ptxas, and another might break it unseen. The first call waits for the GPU.
bool is_one_pass_proven(Device device);

// What the kernels compute, in simple ops. Second derivatives go this way.

/// `lse` is left undefined unless it is asked for.
AttentionResult attention_definition(const AttentionCall& call, const AttentionInputs& inputs, bool with_lse);

/// The softmax's weights in the compute dtype, on the pattern expanded to the batch if it has leading dimensions.
CsrTensor attention_weights_of(const AttentionCall& call, const AttentionInputs& inputs);

}  // namespace lacuna::detail
