#include "examples/common/model_folder.h"

#include <set>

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

void ConfigFile::expect(const char* key, const json& usual) const {
  require(root.value(key, usual) == usual, path + ": " + key + " must be " + usual.dump());
}

std::int64_t ConfigFile::size(const char* key) const {
  const json& value = root.at(key);
  require(value.is_number() && value > 0 && value <= INT32_MAX && value == value.get<std::int64_t>(),
          path + ": " + key + " cannot be " + value.dump());
  return value.get<std::int64_t>();
}

std::int64_t ConfigFile::size(const char* key, std::int64_t if_absent) const {
  return root.value(key, json()).is_null() ? if_absent : size(key);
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
      require(weights.insert(named).second, folder.string() + " has " + named.first + " in two shards");
  }
  return weights;
}

void write_folder(const TensorMap& weights, const fs::path& original, const fs::path& folder) {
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
