#pragma once

#include <string_view>

#include "lacuna/sparse/attention/call.h"

namespace lacuna::detail {

struct NodeOptions {
  std::string_view name;
  bool with_lse = false;
  bool heads_last = false;  ///< q, k, v and the output are [..., rows, H, width].
};

/// Runs a call and puts it on the tape.
AttentionResult record_attention(const AttentionCall& call, const AttentionInputs& inputs, const NodeOptions& options);

}  // namespace lacuna::detail
