#pragma once

#include <lacuna/lacuna.h>

#include <filesystem>
#include <vector>

namespace llama {

struct Config {
  std::int64_t vocabulary, positions, layers, heads, kv_heads, head_width, width, hidden;
  double eps, attention_dropout;
  bool is_tied;
  lacuna::Tensor frequencies;       // Of the rotary positions.
  std::vector<std::int64_t> stops;  // The tokens that end a text.
};

/// Refuses a variant that Model would not compute correctly.
Config read_config(const std::filesystem::path& folder);
/// As they are stored.
lacuna::TensorMap read_weights(const Config& config, const std::filesystem::path& folder);
/// The same weights as Model's parameters, in which the projections of one input are the rows of one matrix.
lacuna::TensorMap for_blocks(const Config& config, lacuna::TensorMap weights);

}  // namespace llama
