#include "lacuna/sparse/attention/call.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "lacuna/ops/detail/widen.h"
#include "lacuna/sparse/patterns.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/per_thread.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

template <class Inputs, class Visit>
void for_members(Inputs& inputs, const Visit& visit) {
  for (auto* member : {&inputs.q, &inputs.k, &inputs.v}) visit(*member);
  for (const auto table : AttentionInputs::kByPair) visit(inputs.*table);
  for (const auto table : AttentionInputs::kByHead) visit(inputs.*table);
}

}  // namespace

AttentionInputs::AttentionInputs(const Tensor& queries, const Tensor& keys, const Tensor& values,
                                 const AttentionOptions& options)
    : ScoreTables{options.bias,         options.entry_bias,    {},           options.mask,
                  options.alibi_slopes, options.relative_bias, options.sinks},
      q(queries),
      k(keys),
      v(values) {}

AttentionInputs::AttentionInputs(std::span<const Tensor> list) {
  auto next = list.begin();
  for_members(*this, [&](Tensor& member) { member = *next++; });
  captured.assign(next, list.end());
}

std::vector<Tensor> AttentionInputs::listed() const {
  std::vector<Tensor> list;
  list.reserve(3 + kByPair.size() + kByHead.size() + captured.size() + 2);  // With what a node saves after them.
  for_members(*this, [&](const Tensor& member) { list.push_back(member); });
  list.insert(list.end(), captured.begin(), captured.end());
  return list;
}

Pattern AttentionCall::pattern_for(const Tensor& q, const Tensor& k) const {
  if (selection() == nullptr) return pattern();
  return selected_pattern(*pairs.selection(), q.size(-2), k.size(-2), numbers.query_offset, heads_of(q));
}

double default_scale(const Tensor& q) { return 1 / std::sqrt(std::max(1.0, static_cast<double>(q.size(-1)))); }

Pattern full_pattern(int64_t rows, int64_t columns) {
  constexpr std::size_t kKept = 4;
  auto& recent = per_thread<std::deque<Pattern>>();
  const auto found = std::ranges::find(recent, Shape(rows, columns), &Pattern::shape);
  if (found != recent.end()) return *found;
  recent.push_front(patterns::full(rows, columns));
  if (recent.size() > kKept) recent.pop_back();
  return recent.front();
}

void check_table_shape(const Tensor& table, const char* name, const Shape& shape, int own_dims) {
  require(table.dim() >= std::ssize(shape) || leading(table.shape(), own_dims).numel() == 1, name, " has shape ",
          table.shape(), ", but goes with ", shape,
          ", so samples could be taken for heads; give it none of the leading dimensions, or all of them with "
          "unsqueeze()");
  require_broadcasts_to(table.shape(), name, shape);
}

void check_bias(const Tensor& q, const Tensor& bias, const char* name, const Shape& shape, int own_dims) {
  if (!bias.defined()) return;
  require(
      bias.dtype() != DType::boolean, name, " is added to the scores, so it cannot be boolean: give attention a ",
      "boolean tensor as its `mask` option, or make a bias that is 0 for the pairs to keep and -inf for the others");
  require_parameter_for(q, bias, name, bias.shape());
  check_table_shape(bias, name, shape, own_dims);
}

}  // namespace lacuna::detail
