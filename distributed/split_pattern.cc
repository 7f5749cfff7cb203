#include "lacuna/distributed/split_pattern.h"

#include <algorithm>

#include "lacuna/distributed/detail/turn.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/views.h"
#include "lacuna/sparse/pattern/pattern_impl.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna {

using namespace detail;

namespace {

// A pattern is cut up by runs of columns, so a long causal mask never costs its entries.

using Columns = HostVector<int64_t>;

/// Numbers of rows that hold about as many entries each.
Shares shares_by_entries(const Pattern& pattern, int ranks) {
  const PatternImpl& whole = pattern.impl();
  if (whole.nnz == 0) return even_shares(whole.height, ranks);
  const RunRows& rows = whole.runs();
  Shares shares(ranks);
  int64_t before = 0;
  for (int64_t row = 0; row < whole.height; ++row) {
    int64_t entries = 0;
    for (int64_t matrix = 0; matrix < whole.matrices; ++matrix)
      entries += entry_count(rows[matrix * whole.height + row]);
    // A row goes to the rank whose part of all the entries has its middle one.
    const double middle =
        (static_cast<double>(before) + static_cast<double>(entries) / 2) / static_cast<double>(whole.nnz);
    ++shares[std::min(ranks - 1, static_cast<int>(middle * ranks))];
    before += entries;
  }
  return shares;
}

/// In order, the columns that have an entry or are in `held`.
Columns columns_in_use(const Pattern& pattern, distributed::Range held) {
  HostVector<char> is_used(pattern.impl().width);
  std::fill(is_used.begin() + held.begin, is_used.begin() + held.end, 1);

  // Among runs of one step and phase, each goes on from where the earlier ones stopped.
  HostVector<Run> runs = pattern.impl().runs().runs();
  const auto lattice = [](const Run& run) { return std::pair(run.step, run.first % run.step); };
  std::ranges::sort(runs, {}, [&](const Run& run) { return std::pair(lattice(run), run.first); });
  int64_t column = 0;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    if (i == 0 || lattice(runs[i]) != lattice(runs[i - 1]) || column < runs[i].first) column = runs[i].first;
    for (; column <= runs[i].last(); column += runs[i].step) is_used[column] = 1;
  }

  Columns columns;
  for (column = 0; column < std::ssize(is_used); ++column) {
    if (is_used[column] != 0) columns.push_back(column);
  }
  return columns;
}

/// The pattern with only these columns, among which are all that have an entry.
Pattern keeping_columns(const Pattern& pattern, const Columns& kept) {
  Columns place(pattern.impl().width);
  for (int64_t i = 0; i < std::ssize(kept); ++i) place[kept[i]] = i;
  Shape shape = pattern.shape();
  shape[-1] = std::ssize(kept);

  const RunRows& rows = pattern.impl().runs();
  HostVector<Run> lone;
  const auto fill = [&](RunRows& runs, int64_t row) {
    for (const Run run : rows[row]) {
      if (place[run.last()] - place[run.first] == run.last() - run.first) {
        runs.add(Run::of(place[run.first], run.count, run.step));
        continue;
      }
      // Columns between its own have gone, so it may no longer be evenly spaced.
      lone.clear();
      for (int64_t i = 0; i < run.count; ++i) lone.push_back(Run::of(place[run.at(i)], 1));
      runs.add_with_strides(lone);
    }
  };
  return pattern_by_rows(shape, fill, pattern.device());
}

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

struct detail::SplitPatternImpl {
  /// Collective.
  SplitPatternImpl(const Pattern& pattern, std::shared_ptr<Communicator> all_ranks, const Shares& row_shares)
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

  struct Indices {
    Tensor columns, wanted;
  };
  /// The two lists of those names, kept as a plan of `local`, so that a CapturedStep never sees them being copied.
  const Indices& indices(Device device) const {
    return local.impl().plan<Indices>(device, 0,
                                      [&] { return Indices{upload(columns, DType::i64, device), to(wanted, device)}; });
  }

  const std::shared_ptr<Communicator> ranks;
  const int64_t number;  ///< Of the collective that made it, by which the ranks tell two splits apart.
  const Shape whole_shape;
  const Shares key_shares;
  const distributed::Range rows, keys;
  const Pattern own_rows;  ///< With all the columns.
  const Columns columns;
  const Pattern local;

  /// How many keys go to each rank and come from each.
  Shares sent, received;
  Tensor wanted;  ///< Those that go, counted from this rank's first.
};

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

Tensor attention(const TensorArg& q, const Tensor& k, const Tensor& v, const SplitPattern& pattern,
                 const AttentionOptions& options) {
  const OpScope scope("attention", q);
  const SplitPatternImpl& split = pattern.impl();
  const int64_t width = split.whole_shape[-1];
  require_float(q, "q");
  require_alike(q, "q", k, "k");
  require_alike(q, "q", v, "v");
  require(q.dim() >= 2 && q.size(-2) == split.rows.size(), "rank ", split.ranks->rank, " holds ", split.rows.size(),
          " rows, but q has shape ", q.shape());
  const Tensor keys = pattern.fetch(k), values = pattern.fetch(v);
  const Tensor& columns = split.indices(q.device()).columns;

  AttentionOptions own = options;
  const int64_t offset = options.query_offset.value_or(width - split.whole_shape[-2]);
  require(offset >= -(int64_t{1} << 48) && offset <= int64_t{1} << 48, "query_offset must be within 2^48 of 0, not ",
          offset);
  require(!(options.score || options.product) || offset == 0 || options.query_offset.has_value(),
          "a score or product function needs query_offset here, since the pattern is not square");
  const int64_t first = split.columns.empty() ? 0 : split.columns.front();
  const bool has_gaps = !split.columns.empty() && split.columns.back() - first >= std::ssize(split.columns);
  if (options.score || options.product ||
      (has_gaps && (options.alibi_slopes.defined() || options.relative_bias.defined()))) {
    // These go by the keys' numbers, so the keys are put back at their positions.
    const auto spread = [&](const Tensor& x) {
      Shape shape = x.shape();
      shape[-2] = width;
      return index_add(zeros(shape, x.options()), -2, columns, x);
    };
    own.query_offset = offset + split.rows.begin;
    return lacuna::attention(q, spread(keys), spread(values), split.own_rows, own);
  }

  own.query_offset = offset + split.rows.begin - first;
  for (Tensor* table : {&own.bias, &own.mask}) {
    if (!table->defined() || table->dim() == 0 || table->size(-1) == 1) continue;
    require(table->size(-1) == width, "a bias or a mask needs all ", width, " columns, but one has shape ",
            table->shape());
    *table = index_select(*table, -1, columns);
  }
  return lacuna::attention(q, keys, values, split.local.at({}), own);
}

}  // namespace distributed
}  // namespace lacuna
