// The format: the header's length as a little-endian u64, the header in JSON, then the tensors' bytes without gaps.

#include "lacuna/io/safetensors.h"

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>

#include "lacuna/io/detail/document.h"
#include "lacuna/io/detail/elements.h"
#include "lacuna/io/detail/files.h"
#include "lacuna/tensor/detail/allocator.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;
using nlohmann::json;

namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kLongestHeader = 100'000'000;  // The format's own limit.
constexpr const char* kMetadataKey = "__metadata__";

struct Entry {
  std::string name;
  StoredType type;
  Shape shape;
  int64_t begin, end;
};

class Header {
 public:
  explicit Header(const InputFile& file) : file_(file) {
    int64_t length = 0;
    file.read(0, &length, sizeof(length));
    file.require(length >= 0 && length <= kLongestHeader, "it is not a safetensors file: its header would take ",
                 static_cast<uint64_t>(length), " bytes");
    data_start = length + int64_t{sizeof(length)};
    file.require(data_start <= file.size(), "it is truncated: its header should end at byte ", data_start, " of its ",
                 file.size());
    constexpr int64_t kMostBytesParsed = 96;  // For each byte of a header that is all brackets.
    blaming(file.path(), [&] { require_memory(Device::cpu(), length, kMostBytesParsed); });
    std::string source(length, ' ');
    file.read(sizeof(length), source.data(), length);
    try {
      parse(source);
    } catch (const json::exception& error) {
      file.require(false,
                   "its header is not that of a safetensors file: ", std::string_view(error.what()).substr(0, 300));
    }
    check_layout();
  }

  std::vector<Entry> entries;
  Metadata metadata;
  int64_t data_start;

 private:
  void parse(const std::string& source) {
    // Without a callback, with which the parser takes quadratic time. It does not recurse.
    const json root = json::parse(source);
    file_.require(root.is_object(), "its header is not a JSON object");
    for (const auto& [name, value] : root.items()) {
      if (name != kMetadataKey)
        entries.push_back(parse_entry(name, value));
      else if (!value.is_null())
        metadata = value.get<Metadata>();
    }
  }

  Shape sizes(const std::string& name, const json& list) const {
    file_.require(list.is_array() && list.size() <= kMaxRank, "the shape and offsets of ", name,
                  " must be lists of at most ", kMaxRank, " numbers");
    Shape numbers;
    for (const json& number : list) {
      file_.require(number.is_number_unsigned() && number.get<uint64_t>() <= INT64_MAX, name, " has ",
                    number.is_number() ? number.dump() : number.type_name(), " where a size should be");
      numbers.push_back(number.get<int64_t>());
    }
    return numbers;
  }

  Entry parse_entry(const std::string& name, const json& value) const {
    const auto dtype = value.at("dtype").get<std::string>();
    const auto* known = std::ranges::find(kStoredTypes, dtype, &StoredType::safetensors_name);
    file_.require(known != kStoredTypes.end(), name, " has dtype ", dtype.substr(0, 20), ", which Lacuna lacks");
    const Shape offsets = sizes(name, value.at("data_offsets"));
    file_.require(offsets.size() == 2 && offsets[0] <= offsets[1], name, " has data_offsets ", offsets);
    return {name, *known, sizes(name, value.at("shape")), offsets[0], offsets[1]};
  }

  void check_layout() {
    std::ranges::sort(entries, {}, [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
    const int64_t available = file_.size() - data_start;
    int64_t next = 0;
    for (const Entry& entry : entries) {
      const int64_t bytes = entry.type.bytes_of(entry.shape);
      file_.require(bytes >= 0, entry.name, " has the impossible shape ", entry.shape);
      file_.require(entry.begin == next, entry.name, " begins at offset ", entry.begin,
                    ", but the tensor before it ends at ", next);
      file_.require(bytes <= available - next, "it is truncated: ", entry.name, " needs ", bytes, " bytes, but ",
                    available - next, " are left");
      file_.require(entry.end - entry.begin == bytes, entry.name, " needs ", bytes, " bytes, but its offsets span ",
                    entry.end - entry.begin);
      next = entry.end;
    }
    file_.require(next == available, available - next, " bytes at its end belong to no tensor");
  }

  const InputFile& file_;
};

int64_t byte_count(const Tensor& x) { return x.numel() * element_size(x.dtype()); }

}  // namespace

Document detail::read_safetensors(const std::filesystem::path& path) {
  const InputFile file(path);
  const Header header(file);
  blaming(path, [&] { require_memory(Device::cpu(), file.size() - header.data_start, 1); });
  Document document{.metadata = header.metadata};
  for (const Entry& entry : header.entries) {
    const Tensor& x = document.tensors[entry.name] = empty(entry.shape, entry.type.dtype);
    file.read(header.data_start + entry.begin, x.data_ptr(), entry.end - entry.begin);
    file.require(widen_in_place(x, entry.type), entry.name, " holds a U64 that does not fit i64");
  }
  return document;
}

TensorMap load_safetensors(const std::filesystem::path& path) {
  const OpScope scope("load_safetensors");
  return read_safetensors(path).tensors;
}

Metadata load_safetensors_metadata(const std::filesystem::path& path) {
  const OpScope scope("load_safetensors_metadata");
  const InputFile file(path);
  return Header(file).metadata;
}

void save_safetensors(const std::filesystem::path& path, const TensorMap& tensors, const Metadata& metadata) {
  const OpScope scope("save_safetensors");
  require(!tensors.contains(kMetadataKey), "the format keeps the name ", kMetadataKey, " for itself");
  for (const auto& [name, x] : tensors) require_defined(x, name.c_str());
  // The widest types go first, which aligns every tensor for readers that map the file.
  std::vector<std::pair<std::string, Tensor>> ordered(tensors.begin(), tensors.end());
  std::ranges::stable_sort(ordered, {}, [](const auto& named) { return -element_size(named.second.dtype()); });

  json root = json::object();
  if (!metadata.empty()) root[kMetadataKey] = metadata;
  int64_t offset = 0;
  for (const auto& [name, x] : ordered) {
    const Shape shape = x.shape();
    if (!x.is_contiguous()) require_memory(Device::cpu(), x.numel(), element_size(x.dtype()));
    root[name] = {{"dtype", stored_type(x.dtype()).safetensors_name},
                  {"shape", std::vector<int64_t>(shape.begin(), shape.end())},
                  {"data_offsets", {offset, offset + byte_count(x)}}};
    offset += byte_count(x);
  }
  std::string header;
  try {
    header = root.dump();
  } catch (const json::exception& error) {
    fail("names and metadata must be UTF-8: ", error.what());
  }
  const int64_t length = round_up(std::ssize(header), 8);
  require(length <= kLongestHeader, "the names and metadata take ", length, " bytes, but the format allows ",
          kLongestHeader);
  header.resize(length, ' ');

  AtomicOutputFile file(path);
  file.write(&length, sizeof(length));
  file.write(header.data(), length);
  for (const auto& [name, x] : ordered) file.write(packed(x, {x.dtype(), Device::cpu()}).data_ptr(), byte_count(x));
  file.commit();
}

}  // namespace lacuna
