#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>

#include "lacuna/tensor/detail/check.h"

// Files whose every failure is an Error that names them.

namespace lacuna::detail {

struct CloseFile {
  void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
};

class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);

  std::int64_t size() const { return size_; }
  void read(std::int64_t offset, void* to, std::int64_t bytes) const;

  template <class... Parts>
  void require(bool holds, const Parts&... parts) const {
    detail::require(holds, path_, ": ", parts...);
  }

 private:
  std::filesystem::path path_;
  std::unique_ptr<std::FILE, CloseFile> file_;
  std::int64_t size_ = 0;
};

/// Writes beside the path, and moves the file there only once it is whole and on the disk.
class AtomicOutputFile {
 public:
  explicit AtomicOutputFile(const std::filesystem::path& path);
  AtomicOutputFile(const AtomicOutputFile&) = delete;
  AtomicOutputFile& operator=(const AtomicOutputFile&) = delete;
  ~AtomicOutputFile();

  void write(const void* from, std::int64_t bytes);
  void commit();

 private:
  void check(bool succeeded) const;

  std::filesystem::path path_, temporary_;
  std::unique_ptr<std::FILE, CloseFile> file_;
};

/// By way of an AtomicOutputFile.
void write_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace lacuna::detail
