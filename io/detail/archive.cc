#include "lacuna/io/detail/archive.h"

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <cstring>

#include "lacuna/tensor/detail/allocator.h"

// The records are those of PKWARE's APPNOTE. Their numbers are little-endian, and one with all bits set stands for a
// wider one elsewhere (ZIP64).

namespace lacuna::detail {
namespace {

constexpr std::string_view kSuffix = ".npy";
constexpr uint64_t kLocal = 0x04034b50, kCentral = 0x02014b50, kEnd = 0x06054b50, kWideEnd = 0x06064b50,
                   kLocator = 0x07064b50, kElsewhere = UINT32_MAX;
constexpr int64_t kPiece = 1 << 20;

/// Some bytes of a file.
struct Record {
  Record(const InputFile& whole, uint64_t offset, uint64_t size) : file(whole) {
    const auto all = static_cast<uint64_t>(file.size());
    require(offset <= all && size <= all - offset);
    bytes.resize(size);
    file.read(static_cast<int64_t>(offset), bytes.data(), static_cast<int64_t>(size));
  }

  void require(bool holds) const { file.require(holds, "it is not a whole .npz file"); }

  uint64_t number(uint64_t at, int size) const {
    require(at + size <= bytes.size());
    uint64_t value = 0;
    std::memcpy(&value, &bytes[at], size);
    return value;
  }

  const InputFile& file;
  HostVector<char> bytes;
};

/// Each number with its size in bytes.
std::string record(std::initializer_list<std::pair<uint64_t, int>> numbers) {
  std::string bytes;
  for (const auto& [value, size] : numbers) bytes.append(reinterpret_cast<const char*>(&value), size);
  return bytes;
}

uint64_t checksum_of(uint64_t before, const void* data, int64_t size) {
  return size == 0 ? before : crc32_z(before, static_cast<const Bytef*>(data), size);
}

HostVector<char> deflated(std::initializer_list<std::string_view> parts) {
  z_stream stream{};
  require(deflateInit2(&stream, Z_DEFAULT_COMPRESSION, Z_DEFLATED, -MAX_WBITS, 8, Z_DEFAULT_STRATEGY) == Z_OK,
          "zlib is out of memory");
  const std::unique_ptr<z_stream, int (*)(z_stream*)> ended(&stream, deflateEnd);
  HostVector<char> packed;
  const auto add = [&](std::string_view piece, int flush) {
    stream.next_in = reinterpret_cast<const Bytef*>(piece.data()), stream.avail_in = piece.size();
    do {
      packed.resize(stream.total_out + (stream.avail_out = 1 << 16));
      stream.next_out = reinterpret_cast<Bytef*>(&packed[stream.total_out]);
      deflate(&stream, flush);
    } while (stream.avail_out == 0);
  };
  for (const std::string_view part : parts) {
    for (std::size_t at = 0; at < part.size(); at += kPiece) add(part.substr(at, kPiece), Z_NO_FLUSH);
  }
  add({}, Z_FINISH);
  packed.resize(stream.total_out);
  return packed;
}

}  // namespace

NpzReader::NpzReader(const std::filesystem::path& path) : file_(path) {
  const int64_t tail_size = std::min<int64_t>(file_.size(), 1 << 17);  // A comment may follow the last record.
  const Record tail(file_, file_.size() - tail_size, tail_size);
  const std::size_t end = std::string_view(tail.bytes.data(), tail_size).rfind(record({{kEnd, 4}}));
  tail.require(end != std::string_view::npos);
  const bool is_wide = end >= 20 && tail.number(end - 20, 4) == kLocator;
  const Record wide(file_, is_wide ? tail.number(end - 12, 8) : 0, is_wide ? 56 : 0);
  const Record list = is_wide ? Record(file_, wide.number(48, 8), wide.number(40, 8))
                              : Record(file_, tail.number(end + 16, 4), tail.number(end + 12, 4));
  uint64_t count = 0;
  for (uint64_t at = 0; at < list.bytes.size(); ++count) {
    const uint64_t extras = at + 46 + list.number(at + 28, 2), extras_end = extras + list.number(at + 30, 2);
    list.require(list.number(at, 4) == kCentral && extras_end <= list.bytes.size());
    Member member{list.number(at + 10, 2), list.number(at + 16, 4), list.number(at + 24, 4), list.number(at + 20, 4),
                  list.number(at + 42, 4)};
    for (uint64_t extra = extras; extra + 4 <= extras_end; extra += 4 + list.number(extra + 2, 2)) {
      uint64_t next = extra + 4;
      for (uint64_t* number : {&member.size, &member.packed_size, &member.offset}) {
        if (list.number(extra, 2) == 1 && *number == kElsewhere)
          *number = list.number(std::exchange(next, next + 8), 8);
      }
    }
    if (const bool is_encrypted = list.number(at + 8, 2) % 2 == 1; is_encrypted) member.method = UINT16_MAX;
    std::string name(list.bytes.data() + at + 46, list.bytes.data() + extras);
    at = extras_end + list.number(at + 32, 2);
    if (!name.ends_with(kSuffix)) continue;
    name.resize(name.size() - kSuffix.size());
    file_.require(members_.emplace(name, member).second, "it has two arrays named ", name);
  }
  list.require(count == (is_wide ? wide.number(32, 8) : tail.number(end + 10, 2)));
}

std::vector<std::string> NpzReader::names() const {
  std::vector<std::string> found;
  found.reserve(members_.size());
  for (const auto& [name, member] : members_) found.push_back(name);
  return found;
}

template <class Read>
auto NpzReader::read_member(const std::string& name, const Read& read) const {
  constexpr uint64_t kBestDeflateRatio = 1032;
  file_.require(contains(name), "it has no array named ", name);
  const Member& member = members_.at(name);
  const std::string place = text(file_.path(), ", array ", name);
  const bool is_stored = member.method == 0;
  require(is_stored || member.method == Z_DEFLATED, place,
          ": it is encrypted, or compressed in a way that NumPy does not use");
  require(member.size / (is_stored ? 1 : kBestDeflateRatio) <= static_cast<uint64_t>(file_.size()), place,
          ": it claims ", member.size, " bytes, which the file cannot hold");
  const Record local(file_, member.offset, 30);
  const uint64_t start = member.offset + 30 + local.number(26, 2) + local.number(28, 2);
  const Record packed(file_, start, is_stored ? 0 : member.packed_size);
  z_stream stream{};
  require(inflateInit2(&stream, -MAX_WBITS) == Z_OK, "zlib is out of memory");
  const std::unique_ptr<z_stream, int (*)(z_stream*)> ended(&stream, inflateEnd);
  stream.next_in = reinterpret_cast<const Bytef*>(packed.bytes.data());
  uint64_t done = 0, checksum = 0;
  const auto read_some = [&](void* to, int64_t bytes) {
    if (is_stored) file_.read(static_cast<int64_t>(start + done), to, bytes);
    stream.next_out = static_cast<Bytef*>(to);
    for (done += bytes; !is_stored && stream.total_out < done;) {
      stream.avail_in = std::min<uint64_t>(kPiece, member.packed_size - stream.total_in);
      stream.avail_out = std::min<uint64_t>(kPiece, done - stream.total_out);
      const int status = inflate(&stream, Z_NO_FLUSH);
      require(status == Z_OK || (status == Z_STREAM_END && stream.total_out == done), place,
              ": it is damaged or truncated");
    }
    checksum = checksum_of(checksum, to, bytes);
  };
  auto result = read(NpySource{place, static_cast<int64_t>(member.size), read_some});
  require(done == member.size, place, ": bytes follow its elements");
  require(checksum == member.checksum, place, ": it is damaged, as its CRC shows");
  return result;
}

Tensor NpzReader::tensor(const std::string& name) const { return read_member(name, read_npy); }
std::string NpzReader::ascii(const std::string& name) const { return read_member(name, read_npy_string); }

void write_npz(const std::filesystem::path& path, const std::map<std::string, NpyBytes>& members, bool compress) {
  constexpr uint64_t kVersion = 45, kUtf8 = 1 << 11, kFirstDay = 33;
  AtomicOutputFile file(path);
  uint64_t offset = 0;
  const auto write = [&](std::string_view bytes) {
    file.write(bytes.data(), std::ssize(bytes)), offset += bytes.size();
  };
  std::string list;
  for (const auto& [name, bytes] : members) {
    const std::string own_name = name + std::string(kSuffix);
    require(name.find('\0') == std::string::npos && own_name.size() <= UINT16_MAX,
            "a name holds a zero byte or is too long");
    const std::string_view data(static_cast<const char*>(bytes.data.data_ptr()), bytes.data_size());
    const HostVector<char> packed = compress ? deflated({bytes.header, data}) : HostVector<char>();
    const uint64_t size = bytes.header.size() + data.size(), packed_size = compress ? packed.size() : size;
    const uint64_t checksum =
        checksum_of(checksum_of(0, bytes.header.data(), std::ssize(bytes.header)), data.data(), std::ssize(data));
    const std::string common = record({{kVersion, 2},
                                       {kUtf8, 2},
                                       {compress ? Z_DEFLATED : 0, 2},
                                       {0, 2},
                                       {kFirstDay, 2},
                                       {checksum, 4},
                                       {UINT64_MAX, 8},
                                       {own_name.size(), 2}});
    list += record({{kCentral, 4}, {kVersion, 2}})
                .append(common)
                .append(record({{28, 2}, {0, 2}, {0, 8}, {kElsewhere, 4}}))
                .append(own_name);
    list += record({{1, 2}, {24, 2}, {size, 8}, {packed_size, 8}, {offset, 8}});
    write(record({{kLocal, 4}}).append(common).append(record({{20, 2}})).append(own_name));
    write(record({{1, 2}, {16, 2}, {size, 8}, {packed_size, 8}}));
    compress ? write({packed.data(), packed.size()}) : (write(bytes.header), write(data));
  }
  const uint64_t start = offset, count = members.size();
  write(list);
  // NumPy knows an empty archive by its beginning with the last record.
  if (count > 0) {
    write(record({{kWideEnd, 4},
                  {44, 8},
                  {kVersion, 2},
                  {kVersion, 2},
                  {0, 8},
                  {count, 8},
                  {count, 8},
                  {list.size(), 8},
                  {start, 8},
                  {kLocator, 4},
                  {0, 4},
                  {offset, 8},
                  {1, 4}}));
  }
  const uint64_t elsewhere = count > 0 ? UINT64_MAX : 0;
  write(record({{kEnd, 4}, {0, 4}, {elsewhere, 4}, {elsewhere, 8}, {0, 2}}));
  file.commit();
}

}  // namespace lacuna::detail
