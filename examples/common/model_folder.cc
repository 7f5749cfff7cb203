#include "examples/common/model_folder.h"

#include <fstream>
#include <set>
#include <sstream>

namespace examples {
namespace {

namespace fs = std::filesystem;
using namespace lacuna;
using nlohmann::json;

constexpr const char *kWeights = "model.safetensors", *kIndex = "model.safetensors.index.json";

std::string contents(const fs::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

/// No bytes leave no file, since one from another model would change how this one is read.
void put(const fs::path& path, const std::string& bytes) {
  if (contents(path) == bytes) return;
  set_aside(path);
  if (bytes.empty()) return;
  require((std::ofstream(path, std::ios::binary) << bytes << std::flush).good(), "cannot write " + path.string());
}

}  // namespace

void refuse_unread(JsonFields& config) {
  config.expect("is_causal", true);
  config.expect("is_encoder_decoder", false);
  config.expect("pruned_heads", json::object());
  // Where the model came from, and how to run it.
  config.ignore({"_*", "*_version", "architectures", "tokenizer_class", "transformers.js_config", "unsloth_*", "*dtype",
                 "use_bfloat16", "use_cache", "torchscript", "output_*", "return_dict*", "is_decoder", "tf_legacy_loss",
                 "tie_encoder_decoder", "chunk_size_feed_forward"});
  // Training, and heads for other tasks.
  config.ignore({"initializer_range", "gradient_checkpointing", "id2label", "label2id", "num_labels", "problem_type",
                 "finetuning_task", "task_specific_params"});
  // Sampling, which the flags decide.
  config.ignore({"*_token_id", "*_penalty", "max_length", "min_length", "do_sample", "temperature", "top_k", "top_p",
                 "typical_p", "num_beam*", "early_stopping", "*no_repeat_ngram_size", "num_return_sequences",
                 "remove_invalid_values", "bad_words_ids", "*suppress_tokens"});
  config.refuse_the_rest();
}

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
      require(weights.try_emplace(named.first, named.second).second,
              folder.string() + " has " + named.first + " in two shards");
  }
  return weights;
}

void write_folder(const TensorMap& weights, const fs::path& original, const fs::path& folder) {
  for (const auto& [name, weight] : weights)
    require(all(isfinite(weight)).item<bool>(), name + " holds a NaN or an infinity, so the model was not written");
  set_aside(folder / kWeights);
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

}  // namespace examples
