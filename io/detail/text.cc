#include "lacuna/io/detail/text.h"

#include <iconv.h>
#include <zlib.h>

#include <cerrno>
#include <system_error>

#include "lacuna/tensor/detail/check.h"

namespace lacuna::detail {
namespace {

/// zlib hands on what is not compressed as it is.
HostVector<char> read_bytes(const std::filesystem::path& path) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rbe"), gzclose);
  if (file == nullptr) fail(std::generic_category().message(errno));
  constexpr int kPiece = 1 << 16;
  HostVector<char> bytes;
  for (int count = kPiece; count == kPiece;) {
    bytes.resize(bytes.size() + kPiece);
    count = gzread(file.get(), &bytes.end()[-kPiece], kPiece);
    bytes.resize(bytes.size() - kPiece + std::max(count, 0));
  }
  int code = 0;
  const std::string_view message = gzerror(file.get(), &code);
  if (code != Z_OK) fail("it cannot be read:", message.substr(message.rfind(':') + 1));
  return bytes;
}

HostVector<char> from_utf16(HostVector<char>& bytes) {
  HostVector<char> converted(bytes.size() / 2 * 3);
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  require(reinterpret_cast<std::intptr_t>(converter) != -1, "this system cannot convert UTF-16; save it as UTF-8");
  char *from = bytes.data(), *to = converted.data();
  std::size_t unread = bytes.size(), room = converted.size();
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  require(unread == 0, "it is UTF-16, but the character at byte ", bytes.size() - unread, " is cut short");
  converted.resize(converted.size() - room);
  return converted;
}

}  // namespace

HostVector<char> read_text(const std::filesystem::path& path) {
  HostVector<char> bytes = read_bytes(path);
  const std::string_view start(bytes.data(), bytes.size());
  if (start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff")) return from_utf16(bytes);
  // An archive's first line would otherwise pass for a title.
  const bool is_binary = start.substr(0, start.find_first_of("\r\n")).find('\0') != start.npos;
  require(!is_binary && !start.starts_with("PK\x03\x04") && !start.starts_with("BZh"),
          "it is not text in UTF-8; if it is an archive, or compressed by other than gzip, unpack it first");
  return bytes;
}

}  // namespace lacuna::detail
