#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>

#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/override.h"

// Files whose every failure is an Error that names them.

namespace lacuna::detail {

struct CloseFile {
  void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
};

/// Runs checks that know nothing of the file, and puts its name into their errors.
template <class Work>
auto blaming(const std::filesystem::path& path, const Work& work) {
  const std::string name = text(current_call().name, ": ", path);
  const Override named(current_call(), Call{name, current_call().location});
  return work();
}

class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return size_; }
  void read(int64_t offset, void* to, int64_t bytes) const;

  template <class... Parts>
  void require(bool holds, const Parts&... parts) const {
    detail::require(holds, path_, ": ", parts...);
  }

 protected:
  int descriptor() const { return fileno(file_.get()); }

 private:
  std::filesystem::path path_;
  std::unique_ptr<std::FILE, CloseFile> file_;
  int64_t size_ = 0;
};

/// One whose bytes the system reads when they are touched.
class MappedFile : public InputFile {
 public:
  explicit MappedFile(const std::filesystem::path& path);

  const std::byte* data() const { return static_cast<const std::byte*>(map_.get()); }
  /// Call it before touching them: a byte that another program has cut off would end the process.
  void require_whole() const;
  /// Starts reading those bytes, without waiting for them.
  void expect(const std::byte* first, int64_t bytes) const;

 private:
  std::shared_ptr<void> map_;
};

/// Writes beside the path, and moves the file there only once it is whole and on the disk.
class AtomicOutputFile {
 public:
  explicit AtomicOutputFile(const std::filesystem::path& path);
  AtomicOutputFile(const AtomicOutputFile&) = delete;
  AtomicOutputFile& operator=(const AtomicOutputFile&) = delete;
  ~AtomicOutputFile();

  void write(const void* from, int64_t bytes);
  /// Later writes replace the first bytes.
  void rewind();
  void commit();

 private:
  void check(bool succeeded) const;

  std::filesystem::path path_, temporary_;
  std::unique_ptr<std::FILE, CloseFile> file_;
  bool is_nameless_ = false;
};

/// By way of an AtomicOutputFile.
void write_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace lacuna::detail
