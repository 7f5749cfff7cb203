#include "lacuna/io/batches.h"

#include <algorithm>

#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/random_kernels.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/loss.h"
#include "lacuna/tensor/create.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna {

using namespace detail;

namespace {

constexpr int64_t kLastPosition = int64_t{1} << 62;

int64_t count_rows(const std::vector<Tensor>& tensors) {
  const OpScope scope("RowBatches");
  require(!tensors.empty(), "there are no tensors");
  for (const Tensor& x : tensors) {
    require_defined(x, "a tensor");
    require(x.dim() > 0 && x.size(0) > 0, "a tensor of shape ", x.shape(), " has no rows");
    require(x.size(0) == tensors[0].size(0), "shapes ", tensors[0].shape(), " and ", x.shape(),
            " differ in their rows");
  }
  return tensors[0].size(0);
}

int64_t count_windows(const TokenList& tokens, TokenWindows windows) {
  const OpScope scope("TokenBatches");
  require(windows.length > 0 && windows.length <= INT32_MAX, "length must be from 1 to ", INT32_MAX, ", not ",
          windows.length);
  const int64_t separator = windows.separator.value_or(0);
  require(separator >= 0 && separator <= INT32_MAX, "the separator ", separator, " is no token");
  require(tokens.size() > 1, "it takes a token and a target, but the list has only ", tokens.size());
  return ceil_div(tokens.size() - 1, windows.length);
}

}  // namespace

Batches::Batches(const char* name, int64_t epoch_size, const BatchOptions& options)
    : options_(options), epoch_size_(epoch_size), end_(kLastPosition) {
  const OpScope scope(name);
  require(options.ranks <= INT32_MAX && options.rank >= 0 && options.rank < options.ranks, "there is no rank ",
          options.rank, " of ", options.ranks);
  require(options.batch_size > 0 && options.batch_size <= INT32_MAX / options.ranks, "batch_size must be from 1 to ",
          INT32_MAX / options.ranks, ", not ", options.batch_size);
  if (!options.epochs) return;
  require(*options.epochs >= 0 && *options.epochs <= kLastPosition / epoch_size, "epochs cannot be ", *options.epochs);
  end_ = *options.epochs * epoch_size;
}

void Batches::seek(int64_t position) {
  const OpScope scope("Batches::seek");
  require(position >= 0 && position <= end_, "the position must be from 0 to ", end_, ", not ", position);
  position_ = position;
}

std::pair<int64_t, int64_t> Batches::share() const {
  const int64_t count = std::min(options_.batch_size * options_.ranks, end_ - position_);
  return {position_ + count * options_.rank / options_.ranks, position_ + count * (options_.rank + 1) / options_.ranks};
}

std::pair<int64_t, int64_t> Batches::checked_share() const {
  require_no_capture("taking the next batch");
  require(!done(), "the epochs are over");
  return share();
}

void Batches::advance() { position_ = std::min(position_ + options_.batch_size * options_.ranks, end_); }

int64_t Batches::sample_at(int64_t position) const {
  if (!options_.shuffle) return position % epoch_size_;
  Shuffle order(epoch_size_);
  order.draw_keys({bits_at(position)});
  return order.within_range(order.enciphered(position % epoch_size_));
}

uint64_t Batches::bits_at(int64_t position) const {
  // Mixed twice, or they would be the key of a Generator's draw with the same seed.
  return options_.shuffle ? split_mix(~split_mix(options_.seed, 0), position / epoch_size_) : 0;
}

RowBatches::RowBatches(std::vector<Tensor> tensors, const BatchOptions& options)
    : Batches("RowBatches", count_rows(tensors), options), tensors_(std::move(tensors)) {}

std::vector<Tensor> RowBatches::next() {
  const OpScope scope("RowBatches::next");
  const auto [first, last] = checked_share();
  Tensor rows = empty({last - first}, DType::i64);
  auto* row = rows.data<int64_t>();
  for (int64_t position = first; position < last; ++position) *row++ = sample_at(position);
  std::vector<Tensor> batch;
  batch.reserve(tensors_.size());
  for (const Tensor& x : tensors_) batch.push_back(index_select(x, 0, to(rows, x.device())));
  advance();
  return batch;
}

TokenBatches::TokenBatches(const TokenList& tokens, TokenWindows windows, const BatchOptions& options)
    : Batches("TokenBatches", count_windows(tokens, windows), options), tokens_(tokens), windows_(windows) {}

std::pair<int64_t, int64_t> TokenBatches::window_at(int64_t position) const {
  const int64_t inputs = tokens_.size() - 1, offset = sample_at(position) * windows_.length;
  const auto shift = static_cast<int64_t>(bits_at(position) % inputs);
  return {(offset + shift) % inputs, std::min(windows_.length, inputs - offset)};
}

TokenBatch TokenBatches::next() {
  const OpScope scope("TokenBatches::next");
  const auto [first, last] = checked_share();
  const int64_t length = windows_.length, inputs = tokens_.size() - 1;
  const Shape shape{last - first, length};
  TokenBatch batch{zeros(shape, DType::i32),
                   full(shape, static_cast<double>(CrossEntropyOptions().ignore_index), DType::i32),
                   empty(shape, DType::i32)};
  for (int64_t row = 0; row < last - first; ++row) {
    int32_t *tokens = batch.tokens.data<int32_t>() + row * length,
            *targets = batch.targets.data<int32_t>() + row * length,
            *begins = batch.begins.data<int32_t>() + row * length;
    const auto [start, count] = window_at(first + row);
    const int64_t before_end = std::min(count, inputs - start);
    tokens_.copy_to(tokens, start, before_end), tokens_.copy_to(targets, start + 1, before_end);
    if (count > before_end) {
      tokens_.copy_to(tokens + before_end, 0, count - before_end);
      tokens_.copy_to(targets + before_end, 1, count - before_end);
    }
    for (int32_t at = 0, begin = 0; at < length; ++at) {
      if (at == before_end || (at < count && tokens[at] == windows_.separator)) begin = at;
      begins[at] = begin;
    }
  }
  advance();
  for (auto [position, end] = share(); position < end; ++position) {
    const auto [start, count] = window_at(position);
    tokens_.expect(start, std::min(count, inputs - start) + 1);
  }
  return batch;
}

}  // namespace lacuna
