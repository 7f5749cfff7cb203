#include "examples/finetune_gpt2/folder.h"

#include <set>

#include "examples/finetune_gpt2/json_file.h"

namespace gpt2 {
namespace {

namespace fs = std::filesystem;
using examples::require;
using nlohmann::json;

constexpr const char *kWeights = "model.safetensors", *kIndex = "model.safetensors.index.json",
                     *kPrefix = "transformer.";

std::string their_name(std::string name) {
  for (const auto& [ours, theirs] :
       std::initializer_list<std::pair<std::string_view, const char*>>{{"norm1.", "ln_1."},
                                                                       {"norm2.", "ln_2."},
                                                                       {"self_attn.in_proj_", "attn.c_attn."},
                                                                       {"self_attn.out_proj.", "attn.c_proj."},
                                                                       {"fc1.", "c_fc."},
                                                                       {"fc2.", "c_proj."}}) {
    if (const std::size_t at = name.find(ours); at != std::string::npos) name.replace(at, ours.size(), theirs);
  }
  return name;
}

/// Their blocks keep a weight as [in, out], and ours as [out, in]. For a square one, no check of shapes would tell.
Tensor in_other_layout(const std::string& name, const Tensor& x) {
  return name.starts_with("h.") && x.dim() == 2 ? transpose(detach(x), 0, 1) : x;
}

/// From one file, or from the shards that an index lists.
TensorMap read_weights(const fs::path& folder) {
  if (fs::exists(folder / kWeights) || !fs::exists(folder / kIndex)) {
    const bool has_pickle =
        fs::exists(folder / "pytorch_model.bin") || fs::exists(folder / "pytorch_model.bin.index.json");
    require(fs::exists(folder / kWeights) || !has_pickle,
            folder.string() +
                " has its weights only as a pickle, which is not safe to load; save them again with transformers");
    return load_safetensors(folder / kWeights);
  }
  const auto shards = with_json(folder / kIndex, [](const json& root) {
    return std::set<std::string>(root.at("weight_map").begin(), root.at("weight_map").end());
  });
  TensorMap weights;
  for (const std::string& shard : shards) {
    require(shard.find('/') == std::string::npos, (folder / kIndex).string() + " points out of its folder: " + shard);
    for (const auto& named : load_safetensors(folder / shard))
      require(weights.insert(named).second, folder.string() + " has " + named.first + " in two shards");
  }
  return weights;
}

std::string contents(const fs::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

/// No bytes leave no file, since one from another model would change how this one is read.
void put(const fs::path& path, const std::string& bytes) {
  if (contents(path) == bytes) return;
  examples::set_aside(path);
  if (bytes.empty()) return;
  require((std::ofstream(path, std::ios::binary) << bytes << std::flush).good(), "cannot write " + path.string());
}

}  // namespace

Config read_config(const fs::path& folder) {
  require(fs::is_directory(folder), folder.string() + " is not a folder; download the model into one first");
  const fs::path path = folder / "config.json";
  return with_json(path, [&](const json& root) {
    const auto expect = [&](const char* key, const json& usual) {
      require(root.value(key, usual) == usual, path.string() + ": " + key + " must be " + usual.dump());
    };
    expect("model_type", "gpt2");
    for (const char* key : {"scale_attn_weights", "tie_word_embeddings"}) expect(key, true);
    for (const char* key : {"scale_attn_by_inverse_layer_idx", "add_cross_attention"}) expect(key, false);
    const std::string activation = root.value("activation_function", "gelu_new");
    if (activation != "gelu" && activation != "gelu_pytorch_tanh") expect("activation_function", "gelu_new");
    const auto size = [&](const char* key) {
      const json& value = root.at(key);
      require(value.is_number() && value > 0 && value <= INT32_MAX && value == value.get<std::int64_t>(),
              path.string() + ": " + key + " cannot be " + value.dump());
      return value.get<std::int64_t>();
    };
    return Config{.vocabulary = size("vocab_size"),
                  .positions = size("n_positions"),
                  .layers = size("n_layer"),
                  .heads = size("n_head"),
                  .width = size("n_embd"),
                  .hidden = root.value("n_inner", json()).is_null() ? 4 * size("n_embd") : size("n_inner"),
                  .eps = root.value("layer_norm_epsilon", 1e-5),
                  .embedding_dropout = root.value("embd_pdrop", 0.1),
                  .dropout = root.value("resid_pdrop", 0.1),
                  .has_exact_gelu = activation == "gelu"};
  });
}

void load_weights(Model& model, const fs::path& folder) {
  TensorMap stored = read_weights(folder), weights;
  const std::string prefix = stored.contains("wpe.weight") ? "" : kPrefix;
  // Of the two names of the tied weight, a file may keep either.
  if (stored.contains("lm_head.weight")) stored.emplace(prefix + "wte.weight", stored.at("lm_head.weight"));
  for (const auto& [name, parameter] : model.parameters()) {
    const auto found = stored.extract(prefix + their_name(name));
    require(!found.empty(), "the weights in " + folder.string() + " lack " + their_name(name));
    weights[name] = in_other_layout(name, found.mapped());
  }
  for (const auto& [name, x] : stored) {
    const bool is_mask = name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
    require(is_mask || (name == "lm_head.weight" && equal(x, weights.at("wte.weight"))),
            "the weights in " + folder.string() + " have " + name + ", which config.json's model lacks");
  }
  model.load(weights);
}

void export_folder(const Model& model, const fs::path& original, const fs::path& folder) {
  TensorMap weights;
  for (const auto& [name, parameter] : model.parameters())
    weights[kPrefix + their_name(name)] = in_other_layout(name, parameter);
  examples::set_aside(folder / kWeights);
  save_safetensors(folder / kWeights, weights, {{"format", "pt"}});
  json config = with_json(original / "config.json", [](const json& root) { return root; });
  // transformers would round the weights to the original's dtype. Its older releases read the second name.
  config["dtype"] = config["torch_dtype"] = "float32";
  put(folder / "config.json", config.dump(2) + '\n');
  for (const char* name :
       {"generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
        "added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja"})
    put(folder / name, contents(original / name));
}

}  // namespace gpt2
