#include "lacuna/io/numpy.h"

#include <algorithm>

#include "lacuna/io/detail/archive.h"
#include "lacuna/io/detail/files.h"
#include "lacuna/io/detail/lines.h"
#include "lacuna/ops/views.h"
#include "lacuna/sparse/pattern/pattern_impl.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

/// The row (or column) of each entry, from a compressed format's offsets.
Tensor expanded_offsets(const Tensor& given, int64_t lines, int64_t nnz) {
  const HostVector<int64_t> offsets = host_indices(given, "indptr", nnz + 1);
  require(std::ssize(offsets) == lines + 1 && offsets.front() == 0 && offsets.back() == nnz &&
              std::ranges::is_sorted(offsets),
          "indptr must rise from 0 to the ", nnz, " entries in ", lines, " steps");
  Tensor expanded = empty({nnz}, DType::i64);
  auto* line_of = expanded.data<int64_t>();
  for (int64_t line = 0; line < lines; ++line) std::fill(line_of + offsets[line], line_of + offsets[line + 1], line);
  return expanded;
}

CsrTensor sparse_matrix(const std::string& format, const TensorMap& arrays) {
  const auto array = [&](const char* name) {
    require(arrays.contains(name), "it has no array named ", name);
    return arrays.at(name);
  };
  const Tensor values = array("data");
  require(array("shape").numel() == 2 && values.dim() == 1, "it does not hold one matrix");
  const Shape shape(array("shape").to_vector<int64_t>());
  checked_pattern_shape(shape);
  if (format == "coo" && arrays.contains("coords"))
    return CsrTensor::from_coo(select(array("coords"), 0, 0), select(array("coords"), 0, 1), values, shape);
  if (format == "coo") return CsrTensor::from_coo(array("row"), array("col"), values, shape);
  const bool by_row = format == "csr";
  const Tensor lines = expanded_offsets(array("indptr"), shape[by_row ? 0 : 1], values.numel()),
               others = array("indices");
  return CsrTensor::from_coo(by_row ? lines : others, by_row ? others : lines, values, shape);
}

}  // namespace

Tensor load_npy(const std::filesystem::path& path) {
  const OpScope scope("load_npy");
  const InputFile file(path);
  int64_t offset = 0;
  return read_npy({text(path), file.size(),
                   [&](void* to, int64_t bytes) { file.read(std::exchange(offset, offset + bytes), to, bytes); }});
}

void save_npy(const std::filesystem::path& path, const Tensor& tensor) {
  const OpScope scope("save_npy");
  const NpyBytes bytes(tensor);
  AtomicOutputFile file(path);
  file.write(bytes.header.data(), std::ssize(bytes.header));
  file.write(bytes.data.data_ptr(), bytes.data_size());
  file.commit();
}

TensorMap load_npz(const std::filesystem::path& path) {
  const OpScope scope("load_npz");
  const NpzReader reader(path);
  TensorMap tensors;
  for (const std::string& name : reader.names()) tensors[name] = reader.tensor(name);
  return tensors;
}

Tensor load_npz(const std::filesystem::path& path, const std::string& name) {
  const OpScope scope("load_npz");
  return NpzReader(path).tensor(name);
}

std::vector<std::string> load_npz_names(const std::filesystem::path& path) {
  const OpScope scope("load_npz_names");
  return NpzReader(path).names();
}

void save_npz(const std::filesystem::path& path, const TensorMap& tensors, NpzOptions options) {
  const OpScope scope("save_npz");
  std::map<std::string, NpyBytes> members;
  for (const auto& [name, tensor] : tensors) {
    require_defined(tensor, name.c_str());
    members.emplace(name, tensor);
  }
  write_npz(path, members, options.compress);
}

CsrTensor load_sparse_npz(const std::filesystem::path& path) {
  const OpScope scope("load_sparse_npz");
  const NpzReader reader(path);
  const std::string format = reader.ascii("format");
  require(format == "csr" || format == "csc" || format == "coo", path, ": its format is ", excerpt(format),
          "; convert it with tocsr() before saving");
  TensorMap arrays;
  for (const char* member : {"shape", "data", "indptr", "indices", "row", "col", "coords"}) {
    if (reader.contains(member)) arrays[member] = reader.tensor(member);
  }
  return blaming(path, [&] { return sparse_matrix(format, arrays); });
}

void save_sparse_npz(const std::filesystem::path& path, const CsrTensor& matrix, NpzOptions options) {
  const OpScope scope("save_sparse_npz");
  const Shape shape = matrix.shape();
  require(shape.size() == 2, "the format holds one matrix, not shape ", shape);
  const Pattern pattern = matrix.pattern();
  write_npz(path,
            {{"format", NpyBytes("csr")},
             {"shape", NpyBytes(tensor({shape[0], shape[1]}))},
             {"indptr", NpyBytes(pattern.row_offsets())},
             {"indices", NpyBytes(pattern.columns())},
             {"data", NpyBytes(packed(matrix.values(), matrix.dtype() == DType::f16 ? DType::f32 : matrix.dtype()))}},
            options.compress);
}

}  // namespace lacuna
