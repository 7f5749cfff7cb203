#include "lacuna/io/matrix_market.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "lacuna/io/detail/entry_list.h"
#include "lacuna/io/detail/files.h"
#include "lacuna/io/detail/lines.h"
#include "lacuna/sparse/pattern/pattern_impl.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

class MatrixReader {
 public:
  explicit MatrixReader(const HostVector<char>& all) : lines_(all), line_(lines_.next() ? lines_.line() : "") {
    one_of("the first word of a Matrix Market file", {"%%matrixmarket", "%matrixmarket"});
    is_vector_ = one_of("the object", {"matrix", "vector"}) == "vector";
    is_array_ = one_of("the format", {"coordinate", "array"}) == "array";
    field_ = one_of("the field", {"real", "double", "integer", "unsigned-integer", "pattern", "complex"});
    lines_.require(field_ != "complex", "Lacuna has no complex numbers");
    lines_.require(field_ != "pattern" || !is_array_, "an array cannot be a pattern");
    const std::string symmetry = one_of("the symmetry", {"general", "symmetric", "skew-symmetric", "hermitian"});
    mirror_ = symmetry == "general" ? 0 : symmetry == "skew-symmetric" ? -1 : 1;

    lines_.require(next_line(), "the sizes are missing");
    height_ = whole_number("the number of rows", 0, INT32_MAX);
    width_ = is_vector_ ? 1 : whole_number("the number of columns", 0, INT32_MAX);
    lines_.require(mirror_ == 0 || (!is_vector_ && height_ == width_), "only a square matrix can be ", symmetry);
    if (!is_array_)
      count_ = whole_number("the number of entries", 0, INT64_MAX);
    else
      count_ = mirror_ == 0 ? height_ * width_ : height_ * (height_ + mirror_) / 2;
  }

  CsrTensor read(TensorOptions options) {
    return field_.ends_with("integer") ? read_as<int64_t>(options) : read_as<double>(options);
  }

 private:
  template <class T>
  CsrTensor read_as(TensorOptions options) {
    EntryList<T> entries;
    const bool has_values = field_ != "pattern";
    // An array goes down each column, and starts at or below the diagonal if it is mirrored.
    const auto top_of = [&](int64_t column) { return mirror_ == 0 ? 0 : column + (mirror_ < 0 ? 1 : 0); };
    for (int64_t entry = 0, row = top_of(0), column = 0; entry < count_; ++entry) {
      lines_.require(next_line(), "the file ends after ", entry, " of its ", count_, " entries");
      if (!is_array_) {
        row = whole_number("the row", 1, height_) - 1;
        column = is_vector_ ? 0 : whole_number("the column", 1, width_) - 1;
      }
      const T value = has_values ? lines_.number<T>(take_word(line_), "the value") : 1;
      lines_.require(mirror_ >= 0 || std::is_floating_point_v<T> || value > std::numeric_limits<T>::lowest(),
                     "the value has no negative");
      if (!is_array_ || value != 0) {
        entries.add(row, column, value);
        if (mirror_ != 0 && row != column) entries.add(column, row, mirror_ * value);
      }
      if (is_array_ && ++row == height_) row = top_of(++column);
    }
    lines_.require(!next_line(), "there are more than the ", count_, " entries that the file declares");
    return entries.matrix({height_, width_}, options);
  }

  /// Moves to the next line that is not a comment.
  bool next_line() {
    lines_.require(take_word(line_).empty(), "there is more on it than expected");
    while (lines_.next()) {
      line_ = lines_.line();
      if (!line_.starts_with('%')) return true;
    }
    return false;
  }

  int64_t whole_number(const char* what, int64_t low, int64_t high) {
    return lines_.number_within(take_word(line_), what, low, high);
  }

  std::string one_of(const char* what, std::initializer_list<std::string_view> choices) {
    std::string found = lower_case(take_word(line_));
    lines_.require(std::ranges::find(choices, found) != choices.end(), what, " cannot be ", excerpt(found));
    return found;
  }

  Lines lines_;
  std::string_view line_;  // What is left of it.
  bool is_vector_, is_array_;
  std::string field_;
  int mirror_;  // The factor of an entry's image across the diagonal; 0 if it has none.
  int64_t height_, width_, count_;
};

template <class T>
void append(std::string& lines, T value, char separator) {
  std::array<char, 32> digits;
  lines.append(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr);
  lines += separator;
}

void write_matrix(const std::filesystem::path& path, const Shape& shape, const Pattern& pattern, const Tensor& given) {
  const OpScope scope("save_matrix_market");
  require(shape.size() == 2, "the format holds one matrix, not shape ", shape);
  const Csr& csr = pattern.impl().csr(Device::cpu());
  const auto* offsets = csr.offsets.data<int64_t>();
  const auto* columns = csr.columns.data<int32_t>();
  const bool is_real = given.defined() && is_floating_point(given.dtype());
  const Tensor values = packed(given, {is_real ? DType::f64 : DType::i64, Device::cpu()});

  AtomicOutputFile file(path);
  std::string lines = "%%MatrixMarket matrix coordinate " + text(is_real           ? "real"
                                                                 : given.defined() ? "integer"
                                                                                   : "pattern",
                                                                 " general\n");
  append(lines, shape[0], ' ');
  append(lines, shape[1], ' ');
  append(lines, pattern.nnz(), '\n');
  for (int64_t row = 0; row < shape[0]; ++row) {
    for (int64_t entry = offsets[row]; entry < offsets[row + 1]; ++entry) {
      append(lines, row + 1, ' ');
      append(lines, columns[entry] + int64_t{1}, values.defined() ? ' ' : '\n');
      if (is_real)
        append(lines, elements<double>(values)[entry], '\n');
      else if (values.defined())
        append(lines, elements<int64_t>(values)[entry], '\n');
    }
    file.write(lines.data(), std::ssize(lines));
    lines.clear();
  }
  file.write(lines.data(), std::ssize(lines));
  file.commit();
}

}  // namespace

CsrTensor load_matrix_market(const std::filesystem::path& path, TensorOptions options) {
  const OpScope scope("load_matrix_market");
  return blaming(path, [&] { return MatrixReader(read_text(path)).read(options); });
}

void save_matrix_market(const std::filesystem::path& path, const CsrTensor& matrix) {
  write_matrix(path, matrix.shape(), matrix.pattern(), matrix.values());
}
void save_matrix_market(const std::filesystem::path& path, const Pattern& pattern) {
  write_matrix(path, pattern.shape(), pattern, {});
}

}  // namespace lacuna
