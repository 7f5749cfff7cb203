#include "examples/llama/folder.h"

#include <cmath>
#include <numbers>

#include "examples/common/model_folder.h"

namespace llama {
namespace {

namespace fs = std::filesystem;
using namespace lacuna;
using examples::JsonFields;
using examples::require;
using nlohmann::json;
using std::int64_t;

constexpr const char* kFirstLearned = "original_max_position_embeddings";

Tensor rotary_frequencies(JsonFields& file, int64_t head_width) {
  // Releases of transformers differ in where they keep these. Where a file has both, the older one counts alone.
  const char* key = file["rope_scaling"].empty() ? "rope_parameters" : "rope_scaling";
  file.ignore({"rope_parameters"});
  json merged{{"rope_theta", file.value("rope_theta", 10000.0)}, {kFirstLearned, file["max_position_embeddings"]}};
  if (!file[key].empty()) merged.update(file[key]);
  if (!file[kFirstLearned].is_null()) merged[kFirstLearned] = file[kFirstLearned];

  JsonFields rope(file.name() + ": " + key, merged);
  rope.expect("partial_rotary_factor", 1);
  const std::string kind = rope.value("rope_type", rope.value<std::string>("type", "default"));
  require(kind == "default" || kind == "llama3",
          rope.name() + ": rotary positions of the type " + kind + " are not supported");
  const double base = rope.positive("rope_theta"), learned = rope.positive(kFirstLearned);
  Tensor frequencies = exp(arange(0, head_width, 2, DType::f64) * (-std::log(base) / static_cast<double>(head_width)));
  if (kind == "llama3") {
    // Llama 3 slows the pairs that turn only a few times over the positions that it first learned.
    const double few = rope.positive("low_freq_factor"), many = rope.positive("high_freq_factor");
    rope.check(many > few, "high_freq_factor");
    const Tensor kept = clamp((frequencies * learned / (2 * std::numbers::pi) - few) / (many - few), 0, 1);
    frequencies = frequencies * (kept + (1 - kept) / rope.positive("factor"));
  }
  rope.refuse_the_rest();
  return frequencies;
}

std::vector<int64_t> stops_in(const json& stops) {
  return {stops.begin(), stops.end()};  // One number counts as a list of one, and null as an empty list.
}

}  // namespace

Config read_config(const fs::path& folder) {
  Config config = examples::with_config(folder, [](JsonFields& file) {
    file.expect("model_type", "llama");
    file.expect("hidden_act", "silu");
    file.expect("partial_rotary_factor", 1);
    file.ignore({"is_llama_config", "pretraining_tp"});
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
                  .eps = file.value("rms_norm_eps", 1e-6),
                  .attention_dropout = file.value("attention_dropout", 0.0),
                  .is_tied = file.value("tie_word_embeddings", false),
                  .frequencies = rotary_frequencies(file, head_width),
                  .stops = stops_in(file["eos_token_id"])};
  });
  if (const fs::path path = folder / "generation_config.json"; fs::exists(path)) {
    const auto read = [](const json& root) { return stops_in(root.value("eos_token_id", json())); };
    for (const int64_t stop : examples::with_json(path, read)) config.stops.push_back(stop);
  }
  return config;
}

TensorMap read_weights(const Config& config, const fs::path& folder) {
  constexpr const char *kHead = "lm_head.weight", *kTable = "model.embed_tokens.weight";
  TensorMap weights = examples::read_weights(folder);
  std::erase_if(weights, [](const auto& named) { return named.first.ends_with(".rotary_emb.inv_freq"); });
  // Of the two names of a tied weight, a file may keep either or both.
  if (config.is_tied && weights.contains(kHead)) {
    const Tensor head = weights.extract(kHead).mapped();
    require(equal(weights.try_emplace(kTable, head).first->second, head),
            folder.string() + " has two different weights that config.json ties");
  }
  return weights;
}

TensorMap for_blocks(const Config& config, TensorMap weights) {
  const int64_t kv_width = config.kv_heads * config.head_width;
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const std::string prefix = "model.layers." + std::to_string(layer) + ".";
    const auto join = [&](const char* ours, std::initializer_list<std::pair<const char*, int64_t>> theirs) {
      std::vector<Tensor> parts;
      for (const auto& [part, rows] : theirs) {
        const std::string name = prefix + part + ".weight";
        const auto found = weights.extract(name);
        require(!found.empty(), "the weights have no value for " + name);
        require(found.mapped().dim() > 0 && found.mapped().size(0) == rows,
                name + " lacks the " + std::to_string(rows) + " rows that config.json gives it");
        parts.push_back(found.mapped());
      }
      require(weights.try_emplace(prefix + ours, parts.size() == 1 ? parts[0] : cat(parts)).second,
              "the weights have " + prefix + ours + ", which Llama lacks");
    };
    join("norm1.weight", {{"input_layernorm", config.width}});
    join("self_attn.in_proj_weight", {{"self_attn.q_proj", config.heads * config.head_width},
                                      {"self_attn.k_proj", kv_width},
                                      {"self_attn.v_proj", kv_width}});
    join("self_attn.out_proj.weight", {{"self_attn.o_proj", config.width}});
    join("norm2.weight", {{"post_attention_layernorm", config.width}});
    join("mlp.fc1.weight", {{"mlp.gate_proj", config.hidden}, {"mlp.up_proj", config.hidden}});
    join("mlp.fc2.weight", {{"mlp.down_proj", config.width}});
  }
  return weights;
}

}  // namespace llama
