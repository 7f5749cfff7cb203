#pragma once

#include <lacuna/lacuna.h>

#include <filesystem>
#include <string>
#include <vector>

namespace stereo_matching {

using namespace lacuna;

/// Two rectified views: left pixel (x, y) shows what right pixel (x - disparity, y) does.
struct Scene {
  std::string name;
  Tensor left, right;  // [3, rows, columns], from 0 to 255.
  Tensor disparity;    // [1, rows, columns], in pixels; 0 where it is unknown, and undefined if all is.
};

/// Reads each folder inside this one, in the order of their names.
std::vector<Scene> load_scenes(const std::filesystem::path& folder);

/// Made-up scenes of textured cards in front of a wall.
std::vector<Scene> generate_scenes();

}  // namespace stereo_matching
