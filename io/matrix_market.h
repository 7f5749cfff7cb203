#pragma once

#include <filesystem>

#include "lacuna/sparse/tensors.h"

namespace lacuna {

/// Reads a real, integer or pattern matrix, in coordinate or array form, with any symmetry. A vector becomes one
/// column. Repeated entries are added up and listed zeros are kept; of an array, only the non-zeros are.
CsrTensor load_matrix_market(const std::filesystem::path& path, TensorOptions options = {});

/// Writes one matrix in coordinate form, with digits enough to read every value back exactly.
void save_matrix_market(const std::filesystem::path& path, const CsrTensor& matrix);
void save_matrix_market(const std::filesystem::path& path, const Pattern& pattern);

}  // namespace lacuna
