#include "lacuna/io/tokens.h"

#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "lacuna/io/detail/elements.h"
#include "lacuna/io/detail/files.h"
#include "lacuna/io/detail/npy.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

struct detail::TokenSource {
  std::optional<MappedFile> file;
  Tensor list;
  const std::byte* data = nullptr;
  int64_t token_bytes = 0;
  bool is_signed = false;
};

using namespace detail;

namespace {

bool fits_16_bits(int64_t vocabulary) { return vocabulary <= 1 << 16; }

/// Its length is the same for any count.
std::string header_of(int64_t vocabulary, int64_t count) {
  return npy_header(fits_16_bits(vocabulary) ? "<u2" : "<i4", {count});
}

template <class Stored>
void widen(int32_t* to, const TokenSource& source, int64_t begin, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    Stored token = 0;
    std::memcpy(&token, source.data + (begin + i) * sizeof(token), sizeof(token));
    if (std::cmp_less(token, 0) || std::cmp_greater(token, INT32_MAX)) {
      fail(source.file ? text(source.file->path(), ": ") : "", "token ", begin + i, " is ", +token,
           ", but tokens are from 0 to ", INT32_MAX);
    }
    to[i] = static_cast<int32_t>(static_cast<std::make_unsigned_t<Stored>>(token));
  }
}

template <class Signed>
auto widener(bool is_signed) {
  return is_signed ? widen<Signed> : widen<std::make_unsigned_t<Signed>>;
}

}  // namespace

TokenList::TokenList(const std::filesystem::path& path) {
  const OpScope scope("TokenList");
  const auto source = std::make_shared<TokenSource>();
  const MappedFile& file = source->file.emplace(path);
  int64_t offset = 0;
  const NpyList list = read_npy_list({text(path), file.size(), [&](void* to, int64_t bytes) {
                                        file.read(std::exchange(offset, offset + bytes), to, bytes);
                                      }});
  source->data = file.data() + offset;
  source->token_bytes = list.type.size;
  source->is_signed = list.type.kind() == 'i';
  source_ = source, size_ = list.size;
}

TokenList::TokenList(const std::filesystem::path& path, int token_bytes) {
  const OpScope scope("TokenList");
  require(token_bytes == 1 || token_bytes == 2 || token_bytes == 4, "token_bytes must be 1, 2 or 4, not ", token_bytes);
  const auto source = std::make_shared<TokenSource>();
  const MappedFile& file = source->file.emplace(path);
  file.require(file.size() % token_bytes == 0, "its ", file.size(), " bytes are no whole number of tokens of ",
               token_bytes, " bytes");
  file.require(file.size() < std::ssize(kNpyMagic) || std::memcmp(file.data(), kNpyMagic.data(), kNpyMagic.size()) != 0,
               "it is a .npy file, so leave out token_bytes");
  source->data = file.data();
  source->token_bytes = token_bytes;
  source_ = source, size_ = file.size() / token_bytes;
}

TokenList::TokenList(const Tensor& list) {
  const OpScope scope("TokenList");
  require_defined(list, "the list");
  const DType dtype = list.dtype();
  require(list.dim() == 1 && !is_floating_point(dtype) && dtype != DType::boolean,
          "tokens must be a list of whole numbers, not ", dtype, " ", list.shape());
  const auto source = std::make_shared<TokenSource>();
  source->list = cloned(list, dtype);
  source->data = elements<std::byte>(source->list);
  source->token_bytes = element_size(dtype);
  source->is_signed = dtype != DType::u8;
  source_ = source, size_ = list.numel();
}

TokenList TokenList::slice(int64_t begin, int64_t end) const {
  const OpScope scope("TokenList::slice");
  require(begin >= 0 && begin <= end && end <= size_, "the tokens from ", begin, " to ", end, " are not among the ",
          size_);
  TokenList part = *this;
  part.begin_ += begin, part.size_ = end - begin;
  return part;
}

Tensor TokenList::read() const {
  const OpScope scope("TokenList::read");
  Tensor tokens = empty({size_}, DType::i32);
  copy_to(tokens.data<int32_t>(), 0, size_);
  return tokens;
}

void TokenList::copy_to(int32_t* to, int64_t begin, int64_t count) const {
  const TokenSource& source = *source_;
  if (source.file) source.file->require_whole();
  const auto copy = source.token_bytes == 1   ? widener<std::int8_t>(source.is_signed)
                    : source.token_bytes == 2 ? widener<std::int16_t>(source.is_signed)
                    : source.token_bytes == 4 ? widener<int32_t>(source.is_signed)
                                              : widener<int64_t>(source.is_signed);
  copy(to, source, begin_ + begin, count);
}

void TokenList::expect(int64_t begin, int64_t count) const {
  const TokenSource& source = *source_;
  if (source.file) source.file->expect(source.data + (begin_ + begin) * source.token_bytes, count * source.token_bytes);
}

TokenWriter::TokenWriter(const std::filesystem::path& path, int64_t vocabulary) : vocabulary_(vocabulary) {
  const OpScope scope("TokenWriter");
  require(vocabulary > 0 && vocabulary - 1 <= INT32_MAX, "the vocabulary cannot be ", vocabulary);
  file_ = std::make_unique<AtomicOutputFile>(path);
  const std::string header = header_of(vocabulary, 0);
  file_->write(header.data(), std::ssize(header));
}

TokenWriter::~TokenWriter() = default;

void TokenWriter::append(std::span<const int32_t> tokens) {
  const OpScope scope("TokenWriter::append");
  require(file_ != nullptr, "the file has been committed, or writing it has failed");
  for (const int32_t token : tokens)
    require(token >= 0 && token < vocabulary_, "token ", token, " is not in a vocabulary of ", vocabulary_);
  std::unique_ptr<AtomicOutputFile> file = std::move(file_);  // One with a gap must never be committed.
  if (fits_16_bits(vocabulary_)) {
    file->write(std::vector<std::uint16_t>(tokens.begin(), tokens.end()).data(), 2 * std::ssize(tokens));
  } else {
    file->write(tokens.data(), 4 * std::ssize(tokens));
  }
  file_ = std::move(file), count_ += std::ssize(tokens);
}

void TokenWriter::commit() {
  const OpScope scope("TokenWriter::commit");
  require(file_ != nullptr, "the file has been committed, or writing it has failed");
  const std::unique_ptr<AtomicOutputFile> file = std::move(file_);
  const std::string header = header_of(vocabulary_, count_);
  file->rewind();
  file->write(header.data(), std::ssize(header));
  file->commit();
}

}  // namespace lacuna
