#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

// The parts that all plots share. Lengths are in pixels.

namespace lacuna::detail {

inline constexpr int kPlotFont = 12, kPlotLetter = 8, kPlotLine = 18;
inline constexpr const char* kBlue = "#1f4fa8";
inline constexpr const char* kRed = "#b3261e";

struct Frame {
  int64_t left, top, width, height;
};

std::string outline_of(const Frame& frame);

struct Tick {
  double share;  ///< Of the way from the left, or from the top.
  std::string label;
};

/// A range of numbers that holds some values, with round numbers for its ticks.
class Scale {
 public:
  /// It can show each of the values.
  Scale(std::span<const double> values, bool is_logarithmic);

  static bool can_show(double value, bool is_logarithmic);
  /// From 0 to 1.
  double share_of(double value) const;
  std::vector<Tick> ticks() const;

 private:
  bool is_logarithmic_;
  long double low_ = 0, high_ = 1;  // Their difference may be too large for a double.
};

enum class Anchor { start, middle, end };

/// A user's words, centred on y. An upright label reads from the bottom up.
std::string label_at(double x, double y, const std::string& words, Anchor anchor = Anchor::start,
                     bool is_upright = false);
/// Empty if there are no words.
std::string title_at(double x, const std::string& words);
int64_t width_of_label(const std::string& words);
int64_t width_of_labels(const std::vector<Tick>& ticks);

struct Axis {
  std::vector<Tick> ticks;
  std::string name = {};
  bool has_grid = false;
  bool is_upright = false;  ///< Of the labels below a frame.

  /// How far it reaches to the left of a frame, and below one.
  int64_t width() const;
  int64_t height() const;
  std::string left_of(const Frame& frame) const;
  std::string below(const Frame& frame) const;
};

/// To a tenth of a pixel.
std::string pixels(double length);

}  // namespace lacuna::detail
