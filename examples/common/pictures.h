#pragma once

#include <lacuna/lacuna.h>

#include <filesystem>
#include <vector>

namespace examples {

/// [channels, rows, columns] from 0 to 255, with 1 channel or 3. These are the stored values, whatever gamma the file
/// claims, and 0 where it is wholly transparent.
lacuna::Tensor load_png(const std::filesystem::path& path, int channels);

/// Writes grey panels [rows, columns] side by side; 0 is black and 1 is white.
void save_png(const std::filesystem::path& path, const std::vector<lacuna::Tensor>& panels);

}  // namespace examples
