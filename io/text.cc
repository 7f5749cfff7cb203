#include "lacuna/io/text.h"

#include <iconv.h>
#include <zlib.h>

#include <cerrno>
#include <system_error>

#include "lacuna/io/detail/files.h"
#include "lacuna/io/detail/lines.h"

namespace lacuna {

using namespace detail;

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

}  // namespace

HostVector<char> detail::read_text(const std::filesystem::path& path) {
  HostVector<char> bytes = read_bytes(path);
  const std::string_view start(bytes.data(), bytes.size());
  const char* encoding = start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff") ? "UTF-16" : "UTF-8";
  HostVector<char> decoded(bytes.size() + bytes.size() / 2 + 1);
  char *from = bytes.data(), *to = decoded.data();
  std::size_t unread = bytes.size(), room = decoded.size();
  iconv_t converter = iconv_open("UTF-8", encoding);
  require(reinterpret_cast<std::intptr_t>(converter) != -1, "this system cannot read ", encoding);
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  require(unread == 0, "it is not ", encoding, ": see byte ", bytes.size() - unread,
          ". If it is an archive, or compressed by other than gzip, unpack it first");
  decoded.resize(decoded.size() - room);
  return decoded;
}

std::string load_text(const std::filesystem::path& path) {
  const OpScope scope("load_text");
  const HostVector<char> all = blaming(path, [&] { return read_text(path); });
  const std::string_view text(all.data(), all.size());
  return std::string(text.substr(text.starts_with("\xef\xbb\xbf") ? 3 : 0));
}

void save_text(const std::filesystem::path& path, std::string_view text) {
  const OpScope scope("save_text");
  write_file(path, text);
}

}  // namespace lacuna
