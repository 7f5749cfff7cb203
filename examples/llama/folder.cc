#include "examples/llama/folder.h"

#include <cmath>
#include <numbers>

#include "examples/common/model_folder.h"

namespace llama {
namespace {

namespace fs = std::filesystem;
using namespace lacuna;
using examples::ConfigFile;
using examples::require;
using nlohmann::json;
using std::int64_t;

Tensor rotary_frequencies(const ConfigFile& file, int64_t head_width) {
  // Releases of transformers differ in where they keep these.
  json rope{{"rope_theta", file.root.value("rope_theta", 10000.0)}};
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    if (!file.root.value(key, json()).is_null()) rope.update(file.root.at(key));
  }
  ConfigFile{file.path, rope}.expect("partial_rotary_factor", 1);
  const std::string kind = rope.value("rope_type", rope.value("type", "default"));
  require(kind == "default" || kind == "llama3",
          file.path + ": rotary positions of the type " + kind + " are not supported");
  const double base = rope.at("rope_theta");
  require(base > 0, file.path + ": rope_theta must be positive");
  Tensor plain = exp(arange(0, head_width, 2, DType::f64) * (-std::log(base) / static_cast<double>(head_width)));
  if (kind == "default") return plain;
  // Llama 3 slows the pairs that turn only a few times over the positions that it first learned.
  const double factor = rope.at("factor"), few = rope.at("low_freq_factor"), many = rope.at("high_freq_factor");
  const Tensor turns = plain * rope.at("original_max_position_embeddings").get<double>() / (2 * std::numbers::pi);
  const Tensor kept = clamp((turns - few) / (many - few), 0, 1);
  return plain * (kept + (1 - kept) / factor);
}

std::vector<int64_t> stops_in(const json& root) {
  const json stops = root.value("eos_token_id", json());
  return {stops.begin(), stops.end()};  // One number counts as a list of one, and null as an empty list.
}

}  // namespace

Config read_config(const fs::path& folder) {
  Config config = examples::with_config(folder, [&](const ConfigFile& file) {
    file.expect("model_type", "llama");
    file.expect("hidden_act", "silu");
    file.expect("partial_rotary_factor", 1);
    file.expect("quantization_config", nullptr);
    for (const char* key : {"attention_bias", "mlp_bias", "rope_interleaved"}) file.expect(key, false);
    const int64_t width = file.size("hidden_size"), heads = file.size("num_attention_heads");
    const int64_t head_width = file.size("head_dim", width / heads);
    return Config{.vocabulary = file.size("vocab_size"),
                  .positions = file.size("max_position_embeddings"),
                  .layers = file.size("num_hidden_layers"),
                  .heads = heads,
                  .kv_heads = file.size("num_key_value_heads", heads),
                  .head_width = head_width,
                  .width = width,
                  .hidden = file.size("intermediate_size"),
                  .eps = file.root.value("rms_norm_eps", 1e-6),
                  .is_tied = file.root.value("tie_word_embeddings", false),
                  .frequencies = rotary_frequencies(file, head_width),
                  .stops = stops_in(file.root)};
  });
  if (const fs::path path = folder / "generation_config.json"; fs::exists(path)) {
    for (const int64_t stop : examples::with_json(path, stops_in)) config.stops.push_back(stop);
  }
  return config;
}

void load_weights(nn::Module& model, const fs::path& folder) {
  constexpr const char *kHead = "lm_head.weight", *kTable = "model.embed_tokens.weight";
  TensorMap weights = examples::read_weights(folder);
  std::erase_if(weights, [](const auto& named) { return named.first.ends_with(".rotary_emb.inv_freq"); });
  // Of the two names of a tied weight, a file may keep either or both.
  if (!model.parameters().contains(kHead) && weights.contains(kHead)) {
    const Tensor head = weights.extract(kHead).mapped();
    require(equal(weights.emplace(kTable, head).first->second, head),
            folder.string() + " has two different weights that config.json ties");
  }
  model.load(weights);
}

}  // namespace llama
