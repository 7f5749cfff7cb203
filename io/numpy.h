#pragma once

#include <filesystem>
#include <string>

#include "lacuna/sparse/tensors.h"

// NumPy's and SciPy's files. Tensors load onto the CPU. Whole-number types that Lacuna lacks are widened, and bf16,
// which NumPy lacks, is saved as float32. Pickles, records and complex numbers are refused.
// If saving fails or is cut short, a file already at the path stays whole.

namespace lacuna {

Tensor load_npy(const std::filesystem::path& path);
void save_npy(const std::filesystem::path& path, const Tensor& tensor);

struct NpzOptions {
  bool compress = false;
};

TensorMap load_npz(const std::filesystem::path& path);
/// Reads only this array.
Tensor load_npz(const std::filesystem::path& path, const std::string& name);
std::vector<std::string> load_npz_names(const std::filesystem::path& path);
void save_npz(const std::filesystem::path& path, const TensorMap& tensors, NpzOptions options = {});

/// What scipy.sparse.save_npz writes, in CSR, CSC or COO form. Repeated entries are added up.
CsrTensor load_sparse_npz(const std::filesystem::path& path);
/// Writes one matrix in CSR form. 16-bit values are saved as float32, as SciPy needs.
void save_sparse_npz(const std::filesystem::path& path, const CsrTensor& matrix, NpzOptions options = {});

}  // namespace lacuna
