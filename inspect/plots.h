#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "lacuna/tensor/tensor.h"

// Plots as SVG. Titles, labels and names are always shown as text, never as markup.

namespace lacuna {
namespace plots {

/// A value that is not finite, or not positive on a logarithmic axis, leaves a gap, and the legend counts those.
struct Series {
  std::string name = {};
  std::vector<double> y = {};
  std::vector<double> x = {};  ///< 0, 1, 2 and so on if it is empty.
};

struct Chart {
  std::vector<Series> curves = {}, points = {};
  std::string title = {}, x_label = {}, y_label = {};
  bool log_x = false, log_y = false;
};

/// Negative values are red, positive ones blue, and those that are not finite black. In a matrix of over 256 rows or
/// columns, a cell shows the value of largest size among those that it covers.
struct HeatMap {
  Tensor values = {};  ///< [rows, columns]
  std::string title = {}, x_label = {}, y_label = {};
  std::vector<std::string> columns = {}, rows = {};  ///< A name for each, in place of its number.
};

/// A pixel that is not finite is magenta.
struct Images {
  Tensor pixels = {};  ///< [rows, columns], [channels, rows, columns] or a batch of those, with 1 or 3 channels.
  std::string title = {};
  std::vector<std::string> captions = {};  ///< One for each image, or none.
  /// The values of black and white. By default they are the least and the greatest.
  std::optional<double> low = {}, high = {};
};

}  // namespace plots

std::string to_svg(const plots::Chart& chart);
std::string to_svg(const plots::HeatMap& map);
std::string to_svg(const plots::Images& images);

/// The file is replaced in one step, so a viewer may reload it while a model trains.
void save_svg(const std::filesystem::path& path, const plots::Chart& chart);
void save_svg(const std::filesystem::path& path, const plots::HeatMap& map);
void save_svg(const std::filesystem::path& path, const plots::Images& images);

}  // namespace lacuna
