// Usage: read_any FILE [OUT.safetensors [NAME]]
// Reads a file with the reader that its extension calls for. It prints the tensors, or saves them for comparison.
// NAME picks one array of an .npz file.

#include <lacuna/lacuna.h>

#include <algorithm>
#include <iostream>

namespace {

using namespace lacuna;

TensorMap parts_of(const CsrTensor& matrix) {
  const Coo coo = to_coo(matrix);
  return {{"shape", tensor({matrix.shape()[0], matrix.shape()[1]})},
          {"rows", coo.rows},
          {"columns", coo.columns},
          {"values", coo.values}};
}

TensorMap read(const std::filesystem::path& path, const char* name) {
  const std::filesystem::path extension = path.extension();
  if (name != nullptr) return {{name, load_npz(path, name)}};
  if (extension == ".mtx") return parts_of(load_matrix_market(path, DType::f64));
  if (extension == ".npy") return {{"array", load_npy(path)}};
  if (extension == ".safetensors") return load_safetensors(path);
  if (extension != ".npz") return parts_of(load_edge_list(path, {.values = DType::f64}));
  return std::ranges::count(load_npz_names(path), "format") > 0 ? parts_of(load_sparse_npz(path)) : load_npz(path);
}

}  // namespace

int main(int argc, char** argv) try {
  const TensorMap tensors = read(argc > 1 ? argv[1] : "", argc > 3 ? argv[3] : nullptr);
  if (argc > 2) {
    save_safetensors(argv[2], tensors);
  } else {
    for (const auto& [name, x] : tensors) std::cout << name << ' ' << x << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
