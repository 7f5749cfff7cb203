#include "lacuna/io/detail/archive.h"

#include <zip.h>

#include <array>

#include "lacuna/io/detail/files.h"

namespace lacuna::detail {
namespace {

using std::int64_t;

constexpr std::string_view kSuffix = ".npy";

std::string describe(int code) {
  zip_error_t error;
  zip_error_init_with_code(&error, code);
  std::string message = zip_error_strerror(&error);
  zip_error_fini(&error);
  return message;
}

}  // namespace

void DiscardArchive::operator()(zip* archive) const { zip_discard(archive); }

NpzReader::NpzReader(const std::filesystem::path& path) : path_(path), file_size_(InputFile(path).size()) {
  int code = 0;
  archive_.reset(zip_open(path.c_str(), ZIP_RDONLY, &code));
  if (archive_ == nullptr) fail(path, ": it is not a whole .npz file: ", describe(code));
  for (int64_t index = 0; index < zip_get_num_entries(archive_.get(), 0); ++index) {
    const char* found = zip_get_name(archive_.get(), index, 0);
    std::string name = found == nullptr ? "" : found;
    if (!name.ends_with(kSuffix)) continue;
    name.resize(name.size() - kSuffix.size());
    require(indices_.emplace(name, index).second, path, ": it has two arrays named ", name);
  }
}

std::vector<std::string> NpzReader::names() const {
  std::vector<std::string> found;
  found.reserve(indices_.size());
  for (const auto& [name, index] : indices_) found.push_back(name);
  return found;
}

template <class Read>
auto NpzReader::read_member(const std::string& name, const Read& read) const {
  constexpr std::uint64_t kBestDeflateRatio = 1032;
  require(contains(name), path_, ": it has no array named ", name);
  const std::string place = text(path_, ", array ", name);
  zip_stat_t status;
  const std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> member(zip_fopen_index(archive_.get(), indices_.at(name), 0),
                                                                 zip_fclose);
  if (member == nullptr || zip_stat_index(archive_.get(), indices_.at(name), 0, &status) != 0)
    fail(place, ": ", zip_strerror(archive_.get()));
  const std::uint64_t ratio = status.comp_method == ZIP_CM_STORE ? 1 : kBestDeflateRatio;
  require(status.size / ratio <= static_cast<std::uint64_t>(file_size_), place, ": it claims ", status.size,
          " bytes, which the file cannot hold");

  const auto read_some = [&](void* to, int64_t bytes) {
    const int64_t count = zip_fread(member.get(), to, bytes);
    if (count < 0) fail(place, ": ", zip_file_strerror(member.get()));
    return count;
  };
  auto result = read(NpySource{place, static_cast<int64_t>(status.size), [&](void* to, int64_t bytes) {
                                 require(read_some(to, bytes) == bytes, place, ": it is truncated");
                               }});
  // The checksum is tested only on reading past the end.
  char beyond = 0;
  require(read_some(&beyond, 1) == 0, place, ": bytes follow its elements");
  return result;
}

Tensor NpzReader::tensor(const std::string& name) const { return read_member(name, read_npy); }
std::string NpzReader::ascii(const std::string& name) const { return read_member(name, read_npy_string); }

void write_npz(const std::filesystem::path& path, const std::map<std::string, NpyBytes>& members, bool compress) {
  AtomicOutputFile file(path);
  if (members.empty()) {
    // libzip writes nothing for an archive without members. This is its closing record alone.
    const std::array<char, 22> end{'P', 'K', 5, 6};
    file.write(end.data(), end.size());
    return file.commit();
  }
  // The archive is put together in memory, so that one piece of code answers for the file.
  const std::unique_ptr<zip_source_t, decltype([](zip_source_t* source) { zip_source_free(source); })> memory(
      zip_source_buffer_create(nullptr, 0, 0, nullptr));
  std::unique_ptr<zip, DiscardArchive> archive(
      memory == nullptr ? nullptr : zip_open_from_source(memory.get(), ZIP_TRUNCATE, nullptr));
  require(archive != nullptr, "cannot write ", path, ": out of memory");
  zip_source_keep(memory.get());
  const auto check = [&](bool succeeded) {
    if (!succeeded) fail("cannot write ", path, ": ", zip_strerror(archive.get()));
  };
  for (const auto& [name, bytes] : members) {
    require(name.find('\0') == std::string::npos && name.size() + kSuffix.size() <= UINT16_MAX,
            "a name holds a zero byte or is too long");
    const std::array<zip_buffer_fragment_t, 2> parts{
        {{reinterpret_cast<zip_uint8_t*>(const_cast<char*>(bytes.header.data())), bytes.header.size()},
         {static_cast<zip_uint8_t*>(bytes.data.data_ptr()), static_cast<zip_uint64_t>(bytes.data_size())}}};
    zip_source_t* source = zip_source_buffer_fragment(archive.get(), parts.data(), bytes.data_size() > 0 ? 2 : 1, 0);
    check(source != nullptr);
    const int64_t index = zip_file_add(archive.get(), (name + std::string(kSuffix)).c_str(), source, ZIP_FL_ENC_UTF_8);
    if (index < 0) zip_source_free(source);
    check(index >= 0 &&
          zip_set_file_compression(archive.get(), index, compress ? ZIP_CM_DEFLATE : ZIP_CM_STORE, 0) == 0);
  }
  check(zip_close(archive.get()) == 0);
  [[maybe_unused]] const zip* const closed = archive.release();

  std::vector<char> buffer(1 << 20);
  int64_t count = zip_source_open(memory.get());
  while (count >= 0 && (count = zip_source_read(memory.get(), buffer.data(), buffer.size())) > 0)
    file.write(buffer.data(), count);
  require(count == 0, "cannot write ", path, ": ", zip_error_strerror(zip_source_error(memory.get())));
  file.commit();
}

}  // namespace lacuna::detail
