#include "lacuna/io/detail/files.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <system_error>

namespace lacuna::detail {
namespace {

namespace fs = std::filesystem;

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

InputFile::InputFile(const fs::path& path) : path_(path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  require(!error, error.message());
  require(fs::is_regular_file(status), "it is not a regular file");
  file_.reset(std::fopen(path.c_str(), "rbe"));
  if (file_ == nullptr || fseeko(file_.get(), 0, SEEK_END) != 0) require(false, last_error());
  size_ = ftello(file_.get());
}

void InputFile::read(std::int64_t offset, void* to, std::int64_t bytes) const {
  require(offset <= size_ && bytes <= size_ - offset, "it is truncated: ", bytes, " bytes should follow byte ", offset,
          " of its ", size_);
  if (bytes == 0) return;
  require(fseeko(file_.get(), offset, SEEK_SET) == 0 && std::fread(to, bytes, 1, file_.get()) == 1, "reading at byte ",
          offset, " failed");
}

AtomicOutputFile::AtomicOutputFile(const fs::path& path) : path_(path) {
  std::error_code error;
  const fs::file_status existing = fs::status(path, error);
  if (fs::exists(existing)) {
    require(fs::is_regular_file(existing), "cannot write ", path, ": it is not a regular file");
    // A link is kept, and what it points to is replaced.
    if (const fs::path target = fs::canonical(path, error); !error) path_ = target;
  }
  static std::atomic<int> serial{0};
  const auto now = std::chrono::steady_clock::now().time_since_epoch().count();
  temporary_ = path_.parent_path() / text(".lacuna-", getpid(), "-", serial++, "-", now, ".part");
  file_.reset(std::fopen(temporary_.c_str(), "wbxe"));
  check(file_ != nullptr);
  if (fs::exists(existing)) fs::permissions(temporary_, existing.permissions(), error);
}

AtomicOutputFile::~AtomicOutputFile() {
  std::error_code ignored;
  fs::remove(temporary_, ignored);
}

void AtomicOutputFile::write(const void* from, std::int64_t bytes) {
  check(bytes == 0 || std::fwrite(from, bytes, 1, file_.get()) == 1);
}

void AtomicOutputFile::commit() {
  check(std::fflush(file_.get()) == 0 && fsync(fileno(file_.get())) == 0);
  check(std::fclose(file_.release()) == 0);
  check(std::rename(temporary_.c_str(), path_.c_str()) == 0);
}

void AtomicOutputFile::check(bool succeeded) const {
  if (!succeeded) fail("cannot write ", path_, ": ", last_error());
}

void write_file(const fs::path& path, std::string_view bytes) {
  AtomicOutputFile file(path);
  file.write(bytes.data(), std::ssize(bytes));
  file.commit();
}

}  // namespace lacuna::detail
