#pragma once

#include <filesystem>
#include <string>

#include "lacuna/io/checkpoint.h"

namespace lacuna::detail {

/// A safetensors file of Lacuna's own. Its metadata says what kind it is, and in which version of the format.
struct Document {
  /// A change to what is written needs a new version, which must still read every earlier one.
  static constexpr int kVersion = 2;

  /// Refuses another kind, or a later version.
  static Document load(const std::filesystem::path& path, const std::string& kind);
  void save(const std::filesystem::path& path, const std::string& kind);

  /// These refuse what is missing.
  Tensor tensor(const std::string& name) const;
  /// A one-dimensional tensor of exactly this dtype, and this length unless it is -1.
  Tensor list(const std::string& name, DType dtype, int64_t length = -1) const;
  std::vector<int64_t> numbers(const std::string& name, int64_t length = -1) const {
    return list(name, DType::i64, length).to_vector<int64_t>();
  }

  void put_generator(const std::string& name, const Generator& generator);
  Generator generator(const std::string& name) const;
  /// A state's tensors, generators and patterns. Reading adds to those that it has, or replaces them.
  void put_named(const TrainingState& state);
  void read_named(TrainingState& state) const;
  void put_pattern(const std::string& prefix, const Pattern& pattern);
  Pattern pattern(const std::string& prefix) const;

  TensorMap tensors = {};
  Metadata metadata = {};
};

/// The entries whose names begin with the prefix, without it.
template <class Map>
Map below(const Map& all, const std::string& prefix) {
  Map found;
  for (auto at = all.lower_bound(prefix); at != all.end() && at->first.starts_with(prefix); ++at)
    found.emplace(at->first.substr(prefix.size()), at->second);
  return found;
}

template <class Map>
void put_below(Map& all, const std::string& prefix, const Map& entries) {
  for (const auto& [name, value] : entries) all.emplace(prefix + name, value);
}

/// The tensors and the metadata from one reading of a file, which may be replaced at any time.
Document read_safetensors(const std::filesystem::path& path);

}  // namespace lacuna::detail
