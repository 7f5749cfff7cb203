#include "lacuna/nn/detail/documents.h"

#include "lacuna/ops/activations.h"
#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/sparse/pattern/pattern_impl.h"
#include "lacuna/sparse/pattern/selection_impl.h"

namespace lacuna::detail {
namespace {

std::optional<Selection> ranges_of(const PatternImpl& pattern, Device device) {
  HostVector<int64_t> bounds;
  bool is_one_document = true;
  for (int64_t row = 0; row < pattern.row_count(); ++row) {
    const RunRow runs = pattern.runs()[row];
    const int64_t own = row % pattern.height + pattern.width - pattern.height;
    const Run run = runs.empty() ? Run::of(0, 0) : runs[0];
    require(runs.size() <= 1 && run.step == 1 && run.last() <= own, "each row of the pattern must be one stretch of ",
            "keys that ends at its query or before, as in a causal pattern of documents, but row ",
            row % pattern.height, " is not");
    bounds.insert(bounds.end(), {run.first, run.last() + 1});
    is_one_document = is_one_document && run.first == 0 && run.last() == own;
  }
  if (is_one_document) return {};
  const Tensor both = reshaped(upload(bounds, DType::i64, device), concatenated(leading(pattern.shape, 1), 2));
  return Selection(std::make_shared<SelectionImpl>(SelectionImpl{both, {}, true}));
}

}  // namespace

Documents::Documents(const AttentionStructure* within, const Tensor& q, int64_t keys)
    : rows_(q.size(-2)), keys_(keys), whole_(DType::i64, q.device()) {
  if (within == nullptr) return;
  if (const Pattern* pattern = within->pattern()) {
    require(pattern->shape()[-2] == rows_ && pattern->shape()[-1] == keys, "the pattern has shape ", pattern->shape(),
            ", but the queries and keys call for ", Shape(rows_, keys));
    ranges_ = pattern->impl().plan(q.device(), 0, [&] { return ranges_of(pattern->impl(), q.device()); });
  } else {
    require(within->selection() != nullptr && within->selection()->impl().is_ranges,
            "it chooses among earlier keys, so give it a causal pattern or Selection::ranges()");
    ranges_ = moved_to(*within->selection(), q.device());
  }
  if (!ranges_) return;
  const Shape own = leading(ranges_->impl().given.shape(), 1), shared = concatenated(leading(q.shape(), 3), {1, rows_});
  require(own[-1] == rows_ && (own.size() == 1 || own.size() == shared.size()), "the ranges have shape ", own,
          ", but must be [", rows_, "], or ", shared, " with 1s that broadcast");
  require_broadcasts_to(own, "the structure, which all the heads share,", shared);
}

Tensor Documents::bound(const Selection& ranges, int which) const {
  return clamp(select(ranges.impl().given, -1, which), 0, static_cast<double>(keys_));
}

Tensor Documents::begins() const { return ranges_ ? bound(*ranges_, 0) : zeros({rows_}, whole_); }

Tensor Documents::ends() const {
  const Tensor past_own = arange(keys_ - rows_ + 1, keys_ + 1, 1, whole_);
  return ranges_ ? maximum(minimum(bound(*ranges_, 1), past_own), bound(*ranges_, 0)) : past_own;
}

Selection Documents::finished(Spans spans, int64_t most) const {
  const Tensor all_begins = begins(), all_ends = ends();
  const std::vector<Tensor> bounds = fuse_over(all_ends, [&] {
    const auto stride = static_cast<double>(spans.stride);
    const Tensor first = floor_divide(all_begins, stride);
    const Tensor end =
        first + floor_divide(all_ends - all_begins - static_cast<double>(spans.length - spans.stride), stride);
    return std::vector{maximum(first, end - static_cast<double>(most)), end};
  });
  return Selection::ranges(bounds[0], bounds[1]);
}

Tensor Documents::aligned(const Tensor& tokens, int64_t step) const {
  if (!ranges_ || tokens.numel() == 0 || rows_ == 0) return tokens;
  const auto size = static_cast<double>(step), last_key = static_cast<double>(keys_ - 1);
  const Shape heads = leading(tokens.shape(), 2);
  // A whole step of a document that begins within one of the places' steps holds the last of those places.
  const Tensor places = arange(keys_, whole_), within_step = places % size;
  const Tensor last = clamp(places - within_step + (size - 1), 0, last_key);
  const Tensor begin = index_select(begins(), -1, relu(last - static_cast<double>(keys_ - rows_)));
  const Tensor sources = clamp(last - (last - begin) % size + within_step, 0, last_key);
  const Tensor firsts = reshape(arange(0, heads.numel() * keys_, keys_, whole_), concatenated(heads, 1));
  return embedding(firsts + sources, flatten(tokens, 0, -2));
}

Tensor Documents::attend(const Tensor& q, const Tensor& k, const Tensor& v, const Selection& chosen) const {
  const int size = chosen.impl().options.block_size;
  if (!ranges_ || size == 1) return attention(q, k, v, chosen);
  const Tensor first = begins(), end = ends();
  const Selection own_block = Selection::ranges(maximum(first, end - 1 - (end - 1 - first) % size), end);
  const AttentionOptions placed{.query_offset = keys_ - rows_};
  return merge_attention({attention_with_lse(q, aligned(k, size), aligned(v, size), chosen, placed),
                          attention_with_lse(q, k, v, own_block)})
      .out;
}

}  // namespace lacuna::detail
