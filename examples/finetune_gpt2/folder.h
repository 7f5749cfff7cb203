#pragma once

#include <filesystem>

#include "examples/finetune_gpt2/model.h"

// A model's folder as Hugging Face's transformers reads and writes it.

namespace gpt2 {

/// Refuses a variant that Model would not compute correctly.
Config read_config(const std::filesystem::path& folder);
void load_weights(Model& model, const std::filesystem::path& folder);

void export_folder(const Model& model, const std::filesystem::path& original, const std::filesystem::path& folder);

}  // namespace gpt2
