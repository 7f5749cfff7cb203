#pragma once

#include <filesystem>

#include "lacuna/sparse/tensors.h"

// Patterns and sparse tensors of any shape and dtype, as safetensors files that every later release opens. A regular
// pattern takes a few numbers for each row, not one for each entry. They load onto the CPU.

namespace lacuna {

void save_pattern(const std::filesystem::path& path, const Pattern& pattern);
Pattern load_pattern(const std::filesystem::path& path);

void save_csr(const std::filesystem::path& path, const CsrTensor& x);
CsrTensor load_csr(const std::filesystem::path& path);

void save_block_sparse(const std::filesystem::path& path, const BlockSparseTensor& x);
BlockSparseTensor load_block_sparse(const std::filesystem::path& path);

}  // namespace lacuna
