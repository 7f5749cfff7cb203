#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "lacuna/io/detail/files.h"
#include "lacuna/io/detail/npy.h"

// An .npz file is a ZIP archive of .npy files, each stored or deflated.

namespace lacuna::detail {

class NpzReader {
 public:
  explicit NpzReader(const std::filesystem::path& path);

  /// Without ".npy".
  std::vector<std::string> names() const;
  bool contains(const std::string& name) const { return members_.contains(name); }
  Tensor tensor(const std::string& name) const;
  std::string ascii(const std::string& name) const;

 private:
  template <class Read>
  auto read_member(const std::string& name, const Read& read) const;

  struct Member {
    uint64_t method, checksum, size, packed_size, offset;
  };

  InputFile file_;
  std::map<std::string, Member> members_;
};

void write_npz(const std::filesystem::path& path, const std::map<std::string, NpyBytes>& members, bool compress);

}  // namespace lacuna::detail
