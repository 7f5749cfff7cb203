#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>

#include "lacuna/tensor/tensor.h"

namespace lacuna {
namespace detail {
class AtomicOutputFile;
struct TokenSource;
}  // namespace detail

/// Tokens, which are whole numbers from 0 to 2^31 - 1. A file is mapped into memory and read only where it is used, so
/// it may be larger than memory. Copies and slices share it.
class TokenList {
 public:
  /// A .npy file with a list of little-endian whole numbers, such as a TokenWriter's.
  explicit TokenList(const std::filesystem::path& path);
  /// A file without a header, of unsigned little-endian numbers of 1, 2 or 4 bytes.
  TokenList(const std::filesystem::path& path, int token_bytes);
  /// A copy of a list of i64, i32 or u8.
  explicit TokenList(const Tensor& list);
  // Declaring these leaves no move, after which a list would have no source.
  TokenList(const TokenList&) = default;
  TokenList& operator=(const TokenList&) = default;
  ~TokenList() = default;

  std::int64_t size() const { return size_; }
  /// The tokens from `begin` up to, but not including, `end`.
  TokenList slice(std::int64_t begin, std::int64_t end) const;
  /// All of them, as i32 on the CPU.
  Tensor read() const;

 private:
  friend class TokenBatches;

  void copy_to(std::int32_t* to, std::int64_t begin, std::int64_t count) const;
  /// Has the disk fetch those tokens in the background.
  void expect(std::int64_t begin, std::int64_t count) const;

  std::shared_ptr<const detail::TokenSource> source_;
  std::int64_t begin_ = 0, size_ = 0;
};

/// Writes tokens to a .npy file a piece at a time, in 16 bits if the vocabulary allows that and else in 32. Until
/// commit() has succeeded, a file already at the path stays whole.
class TokenWriter {
 public:
  TokenWriter(const std::filesystem::path& path, std::int64_t vocabulary);
  TokenWriter(const TokenWriter&) = delete;
  TokenWriter& operator=(const TokenWriter&) = delete;
  ~TokenWriter();

  void append(std::span<const std::int32_t> tokens);
  void commit();

 private:
  std::unique_ptr<detail::AtomicOutputFile> file_;
  std::int64_t vocabulary_, count_ = 0;
};

}  // namespace lacuna
