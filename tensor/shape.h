#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <vector>

namespace lacuna {

inline constexpr int kMaxRank = 12;

/// The sizes of a tensor's dimensions, or their strides: at most kMaxRank numbers.
class Shape {
 public:
  using value_type = std::int64_t;
  using const_iterator = const std::int64_t*;

  template <std::integral... Ints>
    requires(sizeof...(Ints) <= kMaxRank)
  Shape(Ints... sizes) : sizes_{static_cast<std::int64_t>(sizes)...}, rank_(sizeof...(Ints)) {}
  Shape(const std::vector<std::int64_t>& sizes) : Shape(sizes.data(), sizes.data() + sizes.size()) {}
  explicit Shape(const std::int64_t* first, const std::int64_t* last);

  std::size_t size() const { return rank_; }
  bool empty() const { return rank_ == 0; }
  /// Checked; -1 is the last.
  std::int64_t operator[](int dim) const { return sizes_[position(dim)]; }
  std::int64_t& operator[](int dim) { return sizes_[position(dim)]; }
  const std::int64_t* begin() const { return sizes_.data(); }
  const std::int64_t* end() const { return sizes_.data() + rank_; }

  /// The product of the sizes; an Error if one is negative or the product overflows.
  std::int64_t numel() const;

  void push_back(std::int64_t size) { insert(rank_, size); }
  /// Puts a size before dimension `dim`; -1 appends.
  void insert(int dim, std::int64_t size);
  void erase(int dim);

  bool operator==(const Shape& other) const;

 private:
  int position(int dim) const {
    if (dim < -rank_ || dim >= rank_) refuse(dim);
    return dim < 0 ? dim + rank_ : dim;
  }
  [[noreturn]] void refuse(int dim) const;

  std::array<std::int64_t, kMaxRank> sizes_{};
  int rank_ = 0;
};

/// Dimension numbers, such as `0` or `{0, -1}`. To a reduction, none means all.
class Dims : public Shape {
 public:
  using Shape::Shape;
  Dims(const std::vector<int>& dims) : Shape(std::vector<std::int64_t>(dims.begin(), dims.end())) {}
};

std::ostream& operator<<(std::ostream& stream, const Shape& shape);

/// The shape that both broadcast to, by NumPy's rule, or an Error.
Shape broadcast_shapes(const Shape& a, const Shape& b);

}  // namespace lacuna
