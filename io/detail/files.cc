#include "lacuna/io/detail/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <system_error>
#include <tuple>

namespace lacuna::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kOpenFiles = "/proc/self/fd/";

fs::path folder_of(const fs::path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

std::string last_error() { return std::generic_category().message(errno); }

/// A link is kept, and what it points to is written, whether or not that is there yet.
fs::path past_links(const fs::path& path) {
  constexpr int kMostLinks = 40;
  fs::path target = path;
  for (int links = 0; links <= kMostLinks; ++links) {
    std::error_code no_link;
    const fs::path next = fs::read_symlink(target, no_link);
    if (no_link) return target;
    target = target.parent_path() / next;
  }
  fail("cannot write ", path, ": its links form a loop");
}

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

void InputFile::read(int64_t offset, void* to, int64_t bytes) const {
  require(offset <= size_ && bytes <= size_ - offset, "it is truncated: ", bytes, " bytes should follow byte ", offset,
          " of its ", size_);
  if (bytes == 0) return;
  require(fseeko(file_.get(), offset, SEEK_SET) == 0 && std::fread(to, bytes, 1, file_.get()) == 1, "reading at byte ",
          offset, " failed");
}

MappedFile::MappedFile(const fs::path& path) : InputFile(path) {
  require(size() > 0, "it is empty");
  void* map = mmap(nullptr, size(), PROT_READ, MAP_SHARED, descriptor(), 0);
  if (map == MAP_FAILED) require(false, "it cannot be mapped into memory: ", last_error());
  map_.reset(map, [bytes = size()](void* mapped) { munmap(mapped, bytes); });
}

void MappedFile::require_whole() const {
  struct stat now{};
  require(fstat(descriptor(), &now) == 0 && now.st_size >= size(), "it has been cut short since it was opened");
}

void MappedFile::expect(const std::byte* first, int64_t bytes) const {
  const int64_t offset = first - data(), into_page = offset % sysconf(_SC_PAGESIZE);
  madvise(static_cast<std::byte*>(map_.get()) + offset - into_page, into_page + bytes, MADV_WILLNEED);
}

AtomicOutputFile::AtomicOutputFile(const fs::path& path) : path_(past_links(path)) {
  struct stat existing{};
  const bool exists = stat(path.c_str(), &existing) == 0;
  if (exists) {
    require(S_ISREG(existing.st_mode), "cannot write ", path, ": it is not a regular file");
    // Renaming would ask only the folder, and access() allows root anything.
    require((existing.st_mode & (S_IWUSR | S_IWGRP | S_IWOTH)) != 0 && access(path.c_str(), W_OK) == 0, "cannot write ",
            path, ": it is read-only");
  }
  static std::atomic<int> serial{0};
  const auto now = std::chrono::steady_clock::now().time_since_epoch().count();
  temporary_ = path_.parent_path() / text(".lacuna-", getpid(), "-", serial++, "-", now, ".part");
  // Where the file system allows it, the file has no name until it is whole, so a kill leaves nothing behind.
  constexpr mode_t kUsualMode = 0666;
  std::error_code error;
  int descriptor =
      fs::exists(kOpenFiles, error) ? open(folder_of(path_).c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, kUsualMode) : -1;
  is_nameless_ = descriptor >= 0;
  if (!is_nameless_) descriptor = open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, kUsualMode);
  check(descriptor >= 0);
  file_.reset(fdopen(descriptor, "wb"));
  check(file_ != nullptr);
  if (!exists) return;
  // Only root may give a file away, but any member may keep its group.
  std::ignore = fchown(descriptor, geteuid() == 0 ? existing.st_uid : geteuid(), existing.st_gid);
  fchmod(descriptor, existing.st_mode & ACCESSPERMS);
}

AtomicOutputFile::~AtomicOutputFile() {
  std::error_code ignored;
  fs::remove(temporary_, ignored);
}

void AtomicOutputFile::write(const void* from, int64_t bytes) {
  check(bytes == 0 || std::fwrite(from, bytes, 1, file_.get()) == 1);
}

void AtomicOutputFile::rewind() { check(fseeko(file_.get(), 0, SEEK_SET) == 0); }

void AtomicOutputFile::commit() {
  check(std::fflush(file_.get()) == 0 && fsync(fileno(file_.get())) == 0);
  if (is_nameless_) {
    const std::string open_file = kOpenFiles + std::to_string(fileno(file_.get()));
    check(linkat(AT_FDCWD, open_file.c_str(), AT_FDCWD, temporary_.c_str(), AT_SYMLINK_FOLLOW) == 0);
  }
  check(std::fclose(file_.release()) == 0);
  check(std::rename(temporary_.c_str(), path_.c_str()) == 0);
  // The new name should outlast a power cut too. Either file is whole, so failing here is no error.
  if (const int folder = open(folder_of(path_).c_str(), O_RDONLY | O_CLOEXEC); folder >= 0) {
    fsync(folder);
    close(folder);
  }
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
