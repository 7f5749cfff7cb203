#include "lacuna/io/matrix_market.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "lacuna/io/detail/files.h"
#include "lacuna/ops/compare.h"
#include "lacuna/sparse/detail/pattern_impl.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;
using std::int64_t;

namespace {

/// Reads a text line by line and word by word. Its errors name the line.
class Words {
 public:
  explicit Words(const InputFile& file) : file_(file), text_(file.size()) {
    file.read(0, text_.data(), file.size());
    rest_ = {text_.data(), text_.size()};
    if (constexpr std::string_view kMark = "\xef\xbb\xbf"; rest_.starts_with(kMark)) rest_.remove_prefix(kMark.size());
  }

  /// Moves to the next line that is neither blank nor, after the first such line, a comment.
  bool next_line() {
    require(word().empty(), "there is more on it than expected");
    while (!rest_.empty()) {
      const std::size_t end = std::min(rest_.find_first_of("\r\n"), rest_.size());
      line_ = rest_.substr(0, end);
      rest_.remove_prefix(std::min(rest_.size(), end + (rest_.substr(end).starts_with("\r\n") ? 2 : 1)));
      ++number_;
      const std::size_t first = line_.find_first_not_of(kSpace);
      if (first != std::string_view::npos && (!std::exchange(started_, true) || line_[first] != '%')) return true;
    }
    line_ = {};
    return false;
  }

  /// In lower case; empty at the end of the line.
  std::string word() {
    line_.remove_prefix(std::min(line_.find_first_not_of(kSpace), line_.size()));
    std::string found(line_.substr(0, line_.find_first_of(kSpace)));
    line_.remove_prefix(found.size());
    for (char& letter : found) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
    return found;
  }

  template <class T>
  T number(const char* what) {
    std::string digits = word();
    require(!digits.empty(), what, " is missing");
    std::ranges::replace(digits, 'd', 'e');  // Fortran's exponent.
    const char *first = digits.data() + (digits.starts_with('+') && !digits.starts_with("+-") ? 1 : 0),
               *last = digits.data() + digits.size();
    T value{};
    const auto [end, error] = std::from_chars(first, last, value);
    if (std::is_floating_point_v<T> && error == std::errc::result_out_of_range && end == last &&
        digits.find("e-") != std::string::npos)
      return 0;
    require(error == std::errc() && end == last, what,
            error == std::errc::result_out_of_range ? " is too large: " : " cannot be ", digits.substr(0, kQuoted));
    return value;
  }

  int64_t number_within(const char* what, int64_t low, int64_t high) {
    const auto value = number<int64_t>(what);
    require(value >= low && value <= high, what, " is ", value, ", but must be from ", low, " to ", high);
    return value;
  }

  std::string one_of(const char* what, std::initializer_list<std::string_view> choices) {
    std::string found = word();
    require(std::ranges::find(choices, found) != choices.end(), what, " cannot be \"", found.substr(0, kQuoted), "\"");
    return found;
  }

  template <class... Parts>
  void require(bool holds, const Parts&... parts) const {
    file_.require(holds, "line ", std::max<int64_t>(number_, 1), ": ", parts...);
  }

 private:
  static constexpr std::string_view kSpace = " \t\v\f";
  static constexpr std::size_t kQuoted = 40;

  const InputFile& file_;
  HostVector<char> text_;
  std::string_view rest_, line_;
  int64_t number_ = 0;
  bool started_ = false;
};

class MatrixReader {
 public:
  explicit MatrixReader(const InputFile& file) : words_(file) {
    words_.next_line();
    words_.one_of("the first word of a Matrix Market file", {"%%matrixmarket", "%matrixmarket"});
    is_vector_ = words_.one_of("the object", {"matrix", "vector"}) == "vector";
    is_array_ = words_.one_of("the format", {"coordinate", "array"}) == "array";
    field_ = words_.one_of("the field", {"real", "double", "integer", "unsigned-integer", "pattern", "complex"});
    words_.require(field_ != "complex", "Lacuna has no complex numbers");
    words_.require(field_ != "pattern" || !is_array_, "an array cannot be a pattern");
    const std::string symmetry = words_.one_of("the symmetry", {"general", "symmetric", "skew-symmetric", "hermitian"});
    mirror_ = symmetry == "general" ? 0 : symmetry == "skew-symmetric" ? -1 : 1;

    words_.require(words_.next_line(), "the sizes are missing");
    height_ = words_.number_within("the number of rows", 0, INT32_MAX);
    width_ = is_vector_ ? 1 : words_.number_within("the number of columns", 0, INT32_MAX);
    words_.require(mirror_ == 0 || (!is_vector_ && height_ == width_), "only a square matrix can be ", symmetry);
    if (!is_array_)
      count_ = words_.number_within("the number of entries", 0, INT64_MAX);
    else
      count_ = mirror_ == 0 ? height_ * width_ : height_ * (height_ + mirror_) / 2;
  }

  bool has_whole_numbers() const { return field_.ends_with("integer"); }

  template <class T>
  CsrTensor read() {
    HostVector<int64_t> rows, columns;
    HostVector<T> values;
    const auto add = [&](int64_t row, int64_t column, T value) {
      rows.push_back(row);
      columns.push_back(column);
      values.push_back(value);
    };
    // An array goes down each column, and starts at or below the diagonal if it is mirrored.
    const auto top_of = [&](int64_t column) { return mirror_ == 0 ? 0 : column + (mirror_ < 0 ? 1 : 0); };
    for (int64_t entry = 0, row = top_of(0), column = 0; entry < count_; ++entry) {
      words_.require(words_.next_line(), "the file ends after ", entry, " of its ", count_, " entries");
      if (!is_array_) {
        row = words_.number_within("the row", 1, height_) - 1;
        column = is_vector_ ? 0 : words_.number_within("the column", 1, width_) - 1;
      }
      const T value = field_ == "pattern" ? 1 : words_.number<T>("the value");
      words_.require(mirror_ >= 0 || std::is_floating_point_v<T> || value > std::numeric_limits<T>::lowest(),
                     "the value has no negative");
      if (!is_array_ || value != 0) {
        add(row, column, value);
        if (mirror_ != 0 && row != column) add(column, row, mirror_ * value);
      }
      if (is_array_ && ++row == height_) row = top_of(++column);
    }
    words_.require(!words_.next_line(), "there are more than the ", count_, " entries that the file declares");
    const auto flat = [](const auto& list) {
      return upload(list, dtype_of<std::decay_t<decltype(list[0])>>(), Device::cpu());
    };
    return CsrTensor::from_coo(flat(rows), flat(columns), flat(values), {height_, width_});
  }

 private:
  Words words_;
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
  const auto* columns = csr.columns.data<std::int32_t>();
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
  const InputFile file(path);
  MatrixReader reader(file);
  const CsrTensor exact = reader.has_whole_numbers() ? reader.read<int64_t>() : reader.read<double>();
  const Tensor values = packed(exact.values(), options.dtype);
  if (is_floating_point(options.dtype)) {
    file.require(equal(isfinite(values), isfinite(exact.values())), "a value is too large for ", options.dtype);
  } else if (options.dtype != DType::boolean) {
    file.require(equal(packed(values, exact.dtype()), exact.values()), "a value does not fit ", options.dtype);
  }
  return {to(exact.pattern(), options.device), packed(values, options)};
}

void save_matrix_market(const std::filesystem::path& path, const CsrTensor& matrix) {
  write_matrix(path, matrix.shape(), matrix.pattern(), matrix.values());
}
void save_matrix_market(const std::filesystem::path& path, const Pattern& pattern) {
  write_matrix(path, pattern.shape(), pattern, {});
}

}  // namespace lacuna
