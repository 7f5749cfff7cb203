#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/fusing.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/softmax.h"
#include "lacuna/ops/views.h"
#include "lacuna/sparse/attention.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

AttentionResult merge_attention(const std::vector<AttentionResult>& parts) {
  const OpScope scope("merge_attention");
  require(!parts.empty(), "there must be at least one part");
  const Tensor& first = parts[0].out;
  std::vector<Tensor> sums;
  for (const auto& [out, lse] : parts) {
    const std::string name = text("the out of part ", sums.size());
    require_float(out, name.c_str());
    require_alike(first, "the out of part 0", out, name.c_str());
    require(out.dim() > 0 && out.shape() == first.shape(), name, " has shape ", out.shape(),
            ", but all must have one shape [..., M, Dv], and the first has ", first.shape());
    const std::string lse_name = text("the lse of part ", sums.size());
    require_defined(lse, lse_name.c_str());
    require_parameter_for(out, lse, lse_name.c_str(), leading(out.shape(), 1));
    sums.push_back(widened(lse));
  }

  const auto empty_rows = allow_anomalies();
  const Tensor all_sums = stack(sums, -1);
  const std::vector<Tensor> shares = split(softmax(all_sums), 1, -1);
  const auto weighted_sum = [&] {
    Tensor out = widened(first) * shares[0];
    for (std::size_t i = 1; i < parts.size(); ++i) out = out + widened(parts[i].out) * shares[i];
    return to(out, first.dtype());
  };
  return {fuse_over(first, weighted_sum), logsumexp(all_sums, -1)};
}

}  // namespace lacuna
