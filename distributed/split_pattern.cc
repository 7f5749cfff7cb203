#include "lacuna/distributed/split_pattern.h"

#include <algorithm>

#include "lacuna/distributed/detail/split_pattern_impl.h"
#include "lacuna/distributed/detail/turn.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/views.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna {

using namespace detail;
using std::int64_t;

namespace {

int64_t agree_on(const Pattern& pattern, Communicator& ranks, const Shares& row_shares) {
  require_no_capture("making a SplitPattern");
  std::string counts;
  for (const int64_t share : row_shares) counts += text(counts.empty() ? "" : ", ", share);
  const int64_t number =
      ranks.agree(text("SplitPattern of ", pattern.shape(), " with ", pattern.nnz(), " entries, fingerprint ",
                       pattern.impl().fingerprint(), " and row counts ", counts));
  const int64_t height = pattern.shape()[-2];
  const auto fits = [&](int64_t share) { return share >= 0 && share <= height; };
  require(
      std::ssize(row_shares) == ranks.size && std::ranges::all_of(row_shares, fits) && total_of(row_shares) == height,
      "row_counts must divide the ", height, " rows among the ", ranks.size, " ranks, but they are [", counts, "]");
  return number;
}

}  // namespace

SplitPatternImpl::SplitPatternImpl(const Pattern& pattern, std::shared_ptr<Communicator> all_ranks,
                                   const Shares& row_shares)
    : ranks(std::move(all_ranks)),
      number(agree_on(pattern, *ranks, row_shares)),
      whole_shape(pattern.shape()),
      key_shares(whole_shape[-1] == whole_shape[-2] ? row_shares : even_shares(whole_shape[-1], ranks->size)),
      rows(range_of(row_shares, ranks->rank)),
      keys(range_of(key_shares, ranks->rank)),
      own_rows(slice(pattern, -2, rows.begin, rows.end)),
      columns(columns_in_use(own_rows, keys)),
      local(keeping_columns(own_rows, columns).at({std::nullopt})),
      received(ranks->size) {
  Columns requests;
  int owner = 0;
  int64_t owners_first = 0;
  for (const int64_t column : columns) {
    while (column >= owners_first + key_shares[owner]) owners_first += key_shares[owner++];
    if (owner == ranks->rank) continue;
    requests.push_back(column - owners_first);
    ++received[owner];
  }
  const Turn turn(ranks, "SplitPattern", "to ask for keys");
  sent = ranks->host().answering(received);
  wanted = turn.exchange(upload(requests, DType::i64, Device::cpu()), 0, received, sent);
}

const SplitPatternImpl::Indices& SplitPatternImpl::indices(Device device) const {
  return local.impl().plan<Indices>(device, 0,
                                    [&] { return Indices{upload(columns, DType::i64, device), to(wanted, device)}; });
}

namespace distributed {

SplitPattern::SplitPattern(const Pattern& pattern, const World& world, Balance balance, SourceLocation location)
    : SplitPattern(pattern, world,
                   balance == Balance::rows ? even_shares(pattern.shape()[-2], world.size())
                                            : shares_by_entries(pattern, world.size()),
                   location) {}

SplitPattern::SplitPattern(const Pattern& pattern, const World& world, const std::vector<int64_t>& row_counts,
                           SourceLocation location) {
  const OpScope scope("SplitPattern", location);
  impl_ = std::make_shared<const SplitPatternImpl>(pattern, world.impl(), row_counts);
}

Range SplitPattern::rows() const { return impl_->rows; }
Range SplitPattern::keys() const { return impl_->keys; }
const Pattern& SplitPattern::local() const { return impl_->local; }
Tensor SplitPattern::columns() const { return upload(impl_->columns, DType::i64, Device::cpu()); }

Tensor SplitPattern::fetch(const TensorArg& x, int dim) const {
  const OpScope scope("fetch", x);
  const SplitPatternImpl& self = *impl_;
  require_defined(x, "x");
  dim = wrap_dim(dim, x.shape());
  require(x.size(dim) == self.keys.size(), "rank ", self.ranks->rank, " holds ", self.keys.size(),
          " keys, but the tensor has shape ", x.shape(), ", with ", x.size(dim), " along dim ", dim);
  const Tensor outgoing = index_select(x, dim, self.indices(x.device()).wanted);
  const Turn turn(self.ranks, "fetch", text("of ", outline(x, dim), " for the split from collective ", self.number));
  const Tensor incoming = turn.exchange(outgoing, dim, self.sent, self.received);
  const int64_t earlier = range_of(self.received, self.ranks->rank).begin;
  const std::vector<Tensor> halo = split_with_sizes(incoming, {earlier, incoming.size(dim) - earlier}, dim);
  return cat({halo[0], x, halo[1]}, dim);
}

}  // namespace distributed
}  // namespace lacuna
