#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "lacuna/io/tokens.h"

namespace lacuna {

struct BatchOptions {
  std::int64_t batch_size = 1;  ///< For each rank.
  bool shuffle = true;          ///< Anew for each epoch.
  std::uint64_t seed = 0;
  /// Without it the batches never end, and all are full. With it the last may be short, and on some ranks empty.
  std::optional<std::int64_t> epochs = {};
  /// Ranks with one seed share out the batches that one process would get with `ranks` times the batch size.
  std::int64_t rank = 0, ranks = 1;
};

/// An epoch takes each sample once, and a batch may run on into the next. The order follows from the seed alone, and
/// takes no memory. Call next() outside a CapturedStep, and pass that its tensors. It never waits for a GPU.
class Batches {
 public:
  /// The samples in an epoch.
  std::int64_t epoch_size() const { return epoch_size_; }
  /// The samples that all the ranks together have taken: a checkpoint's data_position.
  std::int64_t position() const { return position_; }
  /// Goes on from there, with any batch size and any number of ranks.
  void seek(std::int64_t position);
  /// Whether the epochs are over, so that next() would be an Error.
  bool done() const { return position_ >= end_; }

 protected:
  Batches(const char* name, std::int64_t epoch_size, const BatchOptions& options);

  /// The first and the last + 1 of this rank's positions in the next batch.
  std::pair<std::int64_t, std::int64_t> share() const;
  /// Likewise, for a call to next().
  std::pair<std::int64_t, std::int64_t> checked_share() const;
  void advance();
  std::int64_t sample_at(std::int64_t position) const;
  /// Random bits that all the positions of an epoch share, or 0 without `shuffle`.
  std::uint64_t bits_at(std::int64_t position) const;

 private:
  BatchOptions options_;
  std::int64_t epoch_size_, end_, position_ = 0;
};

/// The samples are the rows of tensors that have as many each, such as inputs and their labels.
class RowBatches : public Batches {
 public:
  explicit RowBatches(std::vector<Tensor> tensors, const BatchOptions& options = {});

  /// The same rows of each tensor, on its device.
  std::vector<Tensor> next();

 private:
  std::vector<Tensor> tensors_;
};

struct TokenWindows {
  std::int64_t length = 0;
  /// The token between packed documents. It counts as the first of the document after it.
  std::optional<std::int64_t> separator = {};
};

/// Each is i32 [batch, length], on the CPU.
struct TokenBatch {
  Tensor tokens;
  Tensor targets;  ///< The token after each, or -100, which the losses ignore, where a window is padded.
  Tensor begins;   ///< Where in the window each token's document begins, for Selection::ranges.
};

/// The samples are windows that lie end to end, so an epoch has each token but the first as a target once, and one
/// window may be padded. With `shuffle`, each epoch cuts at other places, and a window runs on from the list's end to
/// its start as into another document.
class TokenBatches : public Batches {
 public:
  TokenBatches(const TokenList& tokens, TokenWindows windows, const BatchOptions& options = {});

  TokenBatch next();

 private:
  /// The first token of that position's window, and how many of its places are not padding.
  std::pair<std::int64_t, std::int64_t> window_at(std::int64_t position) const;

  TokenList tokens_;
  TokenWindows windows_;
};

}  // namespace lacuna
