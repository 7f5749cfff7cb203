#pragma once

#include <lacuna/distributed/distributed.h>

#include <iostream>
#include <memory>
#include <optional>

#include "examples/char_lm/crew.h"

namespace distributed_lm {

using namespace lacuna;
using char_lm::Gpt;

/// The scores for this rank's stretch of each sequence. It is TransformerBlock's formula, in which the keys and values
/// come from this rank's tokens and from the few before them that the window reaches.
inline Tensor scores_for(const Gpt& model, const Tensor& own_tokens, const distributed::SplitPattern& split) {
  Tensor x = model.embed(own_tokens, split.rows().begin);
  for (const nn::TransformerBlock& block : model.blocks()) {
    const Tensor normed = block.norm1(x);
    x = x + model.dropout()(block.self_attn(normed, split.fetch(normed), split.local()));
    x = x + model.dropout()(block.mlp(block.norm2(x)));
  }
  return model.score(x);
}

/// Shares each of char_lm's batches among the ranks: some whole sequences for each, or a stretch of every sequence.
class Ranks final : public char_lm::Crew {
 public:
  Ranks(const distributed::World& world, bool by_sequence) : world_(world), by_sequence_(by_sequence) {}

  Device device(const std::string& name) const override {
    const Device named = Device::parse(name);
    return name == "best" || name == "cuda" ? world_.device() : named;
  }
  bool leads() const override { return world_.rank() == 0; }
  bool for_any(bool holds) const override {
    return all_reduce(tensor(holds), world_, distributed::ReduceOp::max).item<bool>();
  }
  bool can_capture(Device device) const override { return world_.uses_nccl(device); }

  void take_on(Gpt& model) override {
    parallel_ = std::make_unique<distributed::DataParallel>(model, world_);
    if (by_sequence_) split_.emplace(model.pattern(), world_);
    std::cout << world_.size() << (world_.size() == 1 ? " rank" : " ranks") << " of " << num_threads()
              << (num_threads() == 1 ? " thread" : " threads") << ", split by " << (by_sequence_ ? "sequence" : "batch")
              << ", through " << (world_.uses_nccl(model.device()) ? "NCCL" : "MPI") << '\n';
  }

  Tensor find_gradients(const Gpt& model, const Tensor& text, std::int64_t batch) override {
    const std::int64_t length = model.context(), bytes_before = world_.bytes_received();
    const distributed::Range sequences = split_ ? distributed::Range{0, batch} : world_.share(batch);
    const distributed::Range positions = split_ ? split_->rows() : distributed::Range{0, length};

    // Rank 0 draws the batch that char_lm would.
    const Tensor starts = broadcast(randint(0, text.numel() - length, {batch, 1}, text.options()), world_);
    const Tensor places =
        slice(starts, 0, sequences.begin, sequences.end) + arange(positions.begin, positions.end, 1, text.options());
    const auto text_at = [&](const Tensor& at) { return reshape(index_select(text, 0, flatten(at)), at.shape()); };
    const Tensor scores = split_ ? scores_for(model, text_at(places), *split_) : model(text_at(places));

    // Shares may be uneven, so each loss is weighted to make the ranks' mean that of the whole batch. A lone rank's
    // weight is exactly 1. An empty share has a sum, but no mean.
    const double weight = static_cast<double>(world_.size() * places.numel()) / static_cast<double>(batch * length);
    const Reduction reduction = places.numel() == 0 ? Reduction::sum : Reduction::mean;
    const Tensor loss = cross_entropy(scores, text_at(places + 1), {.reduction = reduction}) * weight;
    parallel_->backward(loss);
    if (!bytes_per_step_) bytes_per_step_ = world_.bytes_received() - bytes_before;
    return all_reduce(detach(loss), world_, distributed::ReduceOp::mean);
  }

  /// Each rank takes some whole stretches of context.
  double evaluate(Gpt& model, const Tensor& text) const override {
    const std::int64_t length = model.context(), predicted = text.numel() - 1;
    const distributed::Range own = world_.share((predicted + length - 1) / length);
    const Tensor part = slice(text, 0, own.begin * length, own.end * length + 1);
    const double total = own.size() == 0 ? 0 : Crew::evaluate(model, part) * static_cast<double>(part.numel() - 1);
    return all_reduce(tensor(total), world_).item<double>() / static_cast<double>(predicted);
  }

  void report() const override {
    const Tensor most = all_reduce(tensor(bytes_per_step_.value_or(0)), world_, distributed::ReduceOp::max);
    if (bytes_per_step_) std::cout << "A rank received up to " << most.item<std::int64_t>() << " bytes in each step\n";
  }

  void save(const std::filesystem::path& path, const Gpt& model, const nn::Optimizer& optimizer,
            const TrainingState& state) const override {
    save_checkpoint(path, world_, model, optimizer, state);
  }
  TrainingState load(const std::filesystem::path& path, Gpt& model, nn::Optimizer& optimizer) const override {
    return load_checkpoint(path, world_, model, optimizer);
  }

 private:
  const distributed::World& world_;
  bool by_sequence_;
  std::unique_ptr<distributed::DataParallel> parallel_;
  std::optional<distributed::SplitPattern> split_;
  std::optional<std::int64_t> bytes_per_step_;
};

}  // namespace distributed_lm
