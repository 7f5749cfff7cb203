#pragma once

#include "lacuna/sparse/attention/call.h"

// What the kernels compute, in simple ops. Second derivatives go this way.

namespace lacuna::detail {

/// `lse` is left undefined unless it is asked for.
AttentionResult attention_definition(const AttentionCall& call, const AttentionInputs& inputs, bool with_lse);

/// The softmax's weights in the compute dtype, on the pattern expanded to the batch if it has leading dimensions.
CsrTensor attention_weights_of(const AttentionCall& call, const AttentionInputs& inputs);

}  // namespace lacuna::detail
