#pragma once

#include <lacuna/lacuna.h>

#include "examples/common/json_file.h"

// A model's folder as Hugging Face's transformers reads and writes it.

namespace examples {

struct ConfigFile {
  /// Refuses any other value than the usual one, which an absent key has.
  void expect(const char* key, const nlohmann::json& usual) const;
  /// A positive whole number.
  std::int64_t size(const char* key) const;
  std::int64_t size(const char* key, std::int64_t if_absent) const;

  std::string path;
  const nlohmann::json& root;
};

/// Calls read(ConfigFile) on the folder's config.json.
template <class Read>
auto with_config(const std::filesystem::path& folder, const Read& read) {
  require(std::filesystem::is_directory(folder),
          folder.string() + " is not a folder; download the model into one first");
  const std::filesystem::path path = folder / "config.json";
  return with_json(path, [&](const nlohmann::json& root) { return read(ConfigFile{path, root}); });
}

/// From one file, or from the shards that an index lists.
lacuna::TensorMap read_weights(const std::filesystem::path& folder);

/// Writes float32 weights, and copies the configuration and the tokenizer from the original folder.
/// Files that are in the way are set aside.
void write_folder(const lacuna::TensorMap& weights, const std::filesystem::path& original,
                  const std::filesystem::path& folder);

}  // namespace examples
