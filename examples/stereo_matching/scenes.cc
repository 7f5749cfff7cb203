#include "examples/stereo_matching/scenes.h"

#include <algorithm>
#include <cctype>
#include <iostream>
#include <set>

#include "examples/common/pictures.h"
#include "examples/common/text_file.h"

namespace stereo_matching {
namespace {

namespace fs = std::filesystem;
using examples::require;
using std::int64_t;

/// The grey levels of disparity.png that make one pixel: what scale.txt says, or else Middlebury's for that name.
double disparity_scale(const fs::path& folder) {
  if (const fs::path path = folder / "scale.txt"; fs::exists(path)) {
    std::istringstream words(examples::read_text(path));
    double scale = 0;
    require(words >> scale && scale > 0 && (words >> std::ws).eof(),
            path.string() + " must hold one positive number, such as 4 or 2.5");
    return scale;
  }
  std::string name = folder.filename();
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  const std::set<std::string> from_2001{"barn1", "barn2", "bull", "map", "poster", "sawtooth", "venus"};
  if (name == "tsukuba") return 16;
  if (from_2001.contains(name)) return 8;
  if (name != "cones" && name != "teddy")
    std::cerr << "Warning: " << folder.string() << " has no scale.txt, so 4 grey levels are taken for one pixel\n";
  return 4;
}

Scene generate_scene(const std::string& name, Generator& generator) {
  constexpr int64_t kRows = 96, kColumns = 160, kCards = 6;
  const auto between = [&](int64_t low, int64_t high) { return randint(low, high, {}, generator).item<int64_t>(); };
  Scene scene{name, zeros({3, kRows, kColumns}), zeros({3, kRows, kColumns}), zeros({1, kRows, kColumns})};
  for (int64_t card = 0; card <= kCards; ++card) {
    const int64_t shift = 3 + 3 * card + between(0, 3), top = card == 0 ? 0 : between(0, 64),
                  left = card == 0 ? 0 : between(24, 112);
    const int64_t rows = card == 0 ? kRows : 32, columns = card == 0 ? kColumns : 48;
    const Tensor texture = 255 * squeeze(upsample_nearest2d(rand({1, 3, rows / 4, columns / 4}, generator), 4), 0);
    const auto place = [&](const Tensor& view, int64_t x) {
      return slice(slice(view, 1, top, top + rows), 2, std::max<int64_t>(x, 0), x + columns);
    };
    copy_(place(scene.left, left), texture);
    copy_(place(scene.right, left - shift), slice(texture, 2, std::max<int64_t>(shift - left, 0), columns));
    fill_(place(scene.disparity, left), static_cast<double>(shift));
  }
  return scene;
}

}  // namespace

std::vector<Scene> load_scenes(const fs::path& folder) {
  require(fs::is_directory(folder), folder.string() + " is not a folder");
  std::vector<Scene> scenes;
  for (const fs::path& path : std::set<fs::path>(fs::directory_iterator(folder), {})) {
    if (!fs::is_directory(path) || path.filename().string().starts_with('.')) continue;
    const Scene& scene = scenes.emplace_back(
        Scene{path.filename(), examples::load_png(path / "left.png", 3), examples::load_png(path / "right.png", 3),
              fs::exists(path / "disparity.png") ? examples::load_png(path / "disparity.png", 1) / disparity_scale(path)
                                                 : Tensor()});
    const Shape shape = scene.left.shape();
    const bool has_answers = scene.disparity.defined();
    require(scene.right.shape() == shape && (!has_answers || scene.disparity.shape() == Shape(1, shape[1], shape[2])),
            "the pictures in " + path.string() + " differ in size");
    require(shape[1] >= 32 && shape[2] >= 32 && (!has_answers || any(scene.disparity).item<bool>()),
            path.string() + " needs pictures of at least 32 x 32, and a known disparity");
  }
  require(scenes.size() >= 2, folder.string() + " needs at least two folders, each with left.png and right.png");
  return scenes;
}

std::vector<Scene> generate_scenes() {
  Generator generator(0);
  return {generate_scene("first", generator), generate_scene("second", generator), generate_scene("third", generator)};
}

}  // namespace stereo_matching
