#include "lacuna/io/detail/npy.h"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "lacuna/io/detail/lines.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

constexpr int64_t kLongestHeader = 1 << 20;

class NpyReader {
 public:
  explicit NpyReader(const NpySource& source) : source_(source), left_(source.size) {
    const std::string start = take(8);
    require(start.starts_with(kNpyMagic), "it is not a .npy file");
    require(start[6] >= 1 && start[6] <= 3, "it has the unknown version ", int{start[6]});
    const std::string length_bytes = take(start[6] == 1 ? 2 : 4);
    int64_t length = 0;
    std::memcpy(&length, length_bytes.data(), length_bytes.size());
    require(length <= kLongestHeader, "its header would take ", length, " bytes");
    header_ = take(length);
    std::erase_if(header_, [](char letter) { return letter == ' ' || letter == '\t' || letter == '\n'; });
    std::ranges::replace(header_, '"', '\'');

    require(!field("descr").starts_with('['), "it holds records, which Lacuna lacks");
    std::string_view type = between(field("descr"), '\'', '\'');
    is_big_endian_ = type.starts_with('>');
    if (type.find_first_of("<>|=") == 0) type.remove_prefix(1);
    code_ = type;
    require(!type.starts_with('O'), "it holds pickled Python objects, which are not safe to load");
    is_fortran_ = field("fortran_order").starts_with("True");
    require(is_fortran_ || field("fortran_order").starts_with("False"), "its fortran_order is neither True nor False");
    parse_shape(between(field("shape"), '(', ')'));
  }

  /// The elements' type, once it is known that all of them follow.
  const StoredType& checked_type() const {
    const auto* type = std::ranges::find(kStoredTypes, code_, &StoredType::numpy_code);
    require(type != kStoredTypes.end() && !code_.empty(), "it has dtype ", excerpt(code_),
            code_.starts_with('c')           ? " (complex numbers)"
            : code_.find_first_of("SU") == 0 ? " (text)"
                                             : "",
            ", which Lacuna lacks");
    const int64_t bytes = type->bytes_of(shape_);
    require(bytes >= 0, "it has the impossible shape ", shape_);
    require_left(bytes);
    return *type;
  }

  NpyList list() const {
    const StoredType& type = checked_type();
    require(shape_.size() == 1 && (type.kind() == 'i' || type.kind() == 'u'), "it holds ", type.dtype, " ", shape_,
            ", not a list of whole numbers");
    require(!is_big_endian_ || type.size == 1, "its numbers are big-endian");
    return {type, shape_[0]};
  }

  Tensor tensor() {
    const StoredType& type = checked_type();
    const int64_t size = type.size, bytes = type.bytes_of(shape_);
    const Tensor flat = empty({bytes / size}, type.dtype);
    auto* data = static_cast<std::uint8_t*>(flat.data_ptr());
    if (bytes > 0) source_.read(data, bytes);
    for (int64_t at = 0; is_big_endian_ && at < bytes; at += size) std::reverse(data + at, data + at + size);
    require(widen_in_place(flat, type), "it holds a uint64 that does not fit i64");

    if (!is_fortran_) return owning(reshaped(flat, shape_));
    Shape strides;
    for (int dim = 0; dim < static_cast<int>(shape_.size()); ++dim) strides.push_back(product(shape_, 0, dim));
    return cloned(view(flat, shape_, strides));
  }

  std::string ascii() {
    require((code_.starts_with('S') || code_.starts_with('U')) && shape_.numel() == 1 && left_ <= kLongestHeader,
            "it is not a string");
    std::string letters = take(left_);
    std::erase(letters, '\0');
    return letters;
  }

 private:
  template <class... Parts>
  void require(bool holds, const Parts&... parts) const {
    detail::require(holds, source_.name, ": ", parts...);
  }

  void require_left(int64_t bytes) const {
    require(bytes <= left_, "it is truncated: ", bytes, " bytes should follow, but ", left_, " do");
  }

  std::string take(int64_t bytes) {
    require_left(bytes);
    std::string taken(bytes, '\0');
    source_.read(taken.data(), bytes);
    left_ -= bytes;
    return taken;
  }

  /// The header from a key's value on.
  std::string_view field(const std::string& key) const {
    const std::size_t at = header_.find("'" + key + "':");
    require(at != std::string::npos, "its header has no ", key);
    return std::string_view(header_).substr(at + key.size() + 3);
  }

  std::string_view between(std::string_view rest, char open, char close) const {
    const std::size_t end = rest.find(close, 1);
    require(rest.starts_with(open) && end != std::string_view::npos, "its header is malformed");
    return rest.substr(1, end - 1);
  }

  void parse_shape(std::string_view list) {
    while (!list.empty()) {
      std::string_view item = list.substr(0, list.find(','));
      list.remove_prefix(std::min(list.size(), item.size() + 1));
      if (item.ends_with('L')) item.remove_suffix(1);  // Python 2's long.
      int64_t size = -1;
      const char* end = std::from_chars(item.begin(), item.end(), size).ptr;
      require(size >= 0 && end == item.end(), "its shape is malformed");
      require(shape_.size() < kMaxRank, "it has more than ", kMaxRank, " dimensions");
      shape_.push_back(size);
    }
  }

  const NpySource& source_;
  int64_t left_;
  std::string header_, code_;
  bool is_big_endian_, is_fortran_;
  Shape shape_;
};

}  // namespace

std::string npy_header(const std::string& type, const Shape& shape) {
  std::string sizes;
  for (const int64_t size : shape) sizes += std::to_string(size) + ", ";
  std::string dict = "{'descr': '" + type + "', 'fortran_order': False, 'shape': (" + sizes + "), }";
  // The elements start at a multiple of 64 bytes.
  constexpr int64_t kBefore = 10;
  dict.resize(round_up(kBefore + std::ssize(dict) + 1, 64) - kBefore - 1, ' ');
  dict += '\n';
  return std::string(kNpyMagic) + '\1' + '\0' + static_cast<char>(dict.size() % 256) +
         static_cast<char>(dict.size() / 256) + dict;
}

NpyList read_npy_list(const NpySource& source) { return NpyReader(source).list(); }
Tensor read_npy(const NpySource& source) { return NpyReader(source).tensor(); }
std::string read_npy_string(const NpySource& source) { return NpyReader(source).ascii(); }

NpyBytes::NpyBytes(const Tensor& x)
    : data(packed(x, {x.dtype() == DType::bf16 ? DType::f32 : x.dtype(), Device::cpu()})) {
  header =
      npy_header(text(element_size(data.dtype()) == 1 ? '|' : '<', stored_type(data.dtype()).numpy_code), x.shape());
}

NpyBytes::NpyBytes(const std::string& ascii)
    : header(npy_header("|S" + std::to_string(ascii.size()), {})),
      data(tensor(std::vector<std::uint8_t>(ascii.begin(), ascii.end()))) {}

}  // namespace lacuna::detail
