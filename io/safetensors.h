#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "lacuna/tensor/tensor.h"

namespace lacuna {

using Metadata = std::map<std::string, std::string>;

/// Reads every tensor onto the CPU. What the header claims is checked against the file's length first.
TensorMap load_safetensors(const std::filesystem::path& path);
Metadata load_safetensors_metadata(const std::filesystem::path& path);

/// Tensors may be on any device. If saving fails or is cut short, a file already at `path` stays whole.
void save_safetensors(const std::filesystem::path& path, const TensorMap& tensors, const Metadata& metadata = {});

}  // namespace lacuna
