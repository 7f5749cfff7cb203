#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "lacuna/io/detail/npy.h"

struct zip;

// An .npz file is a ZIP archive of .npy files.

namespace lacuna::detail {

struct DiscardArchive {
  void operator()(zip* archive) const;
};

class NpzReader {
 public:
  explicit NpzReader(const std::filesystem::path& path);

  /// Without ".npy".
  std::vector<std::string> names() const;
  bool contains(const std::string& name) const { return indices_.contains(name); }
  Tensor tensor(const std::string& name) const;
  std::string ascii(const std::string& name) const;

 private:
  template <class Read>
  auto read_member(const std::string& name, const Read& read) const;

  std::filesystem::path path_;
  std::int64_t file_size_;
  std::unique_ptr<zip, DiscardArchive> archive_;
  std::map<std::string, std::uint64_t> indices_;
};

void write_npz(const std::filesystem::path& path, const std::map<std::string, NpyBytes>& members, bool compress);

}  // namespace lacuna::detail
