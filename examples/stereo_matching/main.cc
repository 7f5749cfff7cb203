// Learns to match two views with QuadTree cross-attention, and compares it with dense attention. Read matcher.h first.

#include <algorithm>
#include <chrono>
#include <iomanip>

#include "examples/common/command_line.h"
#include "examples/common/pictures.h"
#include "examples/stereo_matching/baselines.h"
#include "examples/stereo_matching/matcher.h"
#include "examples/stereo_matching/scenes.h"

namespace stereo_matching {
namespace {

using std::int64_t;

struct Flags {
  std::optional<std::string> data, test;
  std::string out = ".", device = "best";
  int steps = 400, topk = 24;
  std::uint64_t seed = 0;
};

/// Pads with black, and with unknown disparities, to the sizes that the model takes.
Tensor padded(const Tensor& picture, Device device) {
  const auto missing = [&](int dim) {
    return (Matcher::kMultiple - picture.size(dim) % Matcher::kMultiple) % Matcher::kMultiple;
  };
  return to(unsqueeze(pad(picture, {0, missing(2), 0, missing(1)}), 0), device);
}

/// Each step takes two strips at random from one scene.
void train(const Matcher& model, const std::vector<Scene>& scenes, int steps, Device device) {
  nn::AdamW optimizer(model.parameters());
  const nn::CosineSchedule schedule{.peak = 5e-3, .warmup_steps = steps / 10, .total_steps = steps};
  for (int step = 0; step < steps; ++step) {
    const Scene& scene = scenes[step % scenes.size()];
    const std::vector<int64_t> tops = randint(0, scene.left.size(1) - Matcher::kMultiple + 1, {2}).to_vector<int64_t>();
    const auto strips = [&](const Tensor& picture) {
      const auto strip = [&](int64_t top) { return padded(slice(picture, 1, top, top + Matcher::kMultiple), device); };
      return cat({strip(tops[0]), strip(tops[1])});
    };
    const Tensor loss = model.loss(strips(scene.left), strips(scene.right), strips(scene.disparity));
    optimizer.zero_grad();
    backward(loss);
    nn::clip_grad_norm_(model.parameters(), 1);
    optimizer.set_learning_rate(schedule(step));
    optimizer.step();
    if (step % 100 == 0) std::cout << "  step " << step << "  loss " << loss.item<double>() << '\n' << std::flush;
  }
}

Tensor predict(const Matcher& model, const Scene& scene, Device device) {
  const NoGrad no_grad;
  const Tensor whole = to(model(padded(scene.left, device), padded(scene.right, device))[0], Device::cpu());
  return slice(slice(whole, 1, 0, scene.left.size(1)), 2, 0, scene.left.size(2));
}

/// Returns the disparity that `find` gives, and prints how good it is if that is known.
Tensor report(const std::string& name, const Scene& scene, const std::function<Tensor()>& find) {
  const auto start = std::chrono::steady_clock::now();
  Tensor found = find();
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  if (scene.disparity.defined()) {
    std::cout << name << "_within_1px=" << share_within(1, found, scene.disparity) << '\n'
              << name << "_within_3px=" << share_within(3, found, scene.disparity) << "  (" << taken.count() << " s)\n"
              << std::flush;
  }
  return found;
}

/// Leaves the scenes to train on.
Scene hold_out(std::vector<Scene>& scenes, const std::optional<std::string>& name) {
  const auto lacks_answers = [](const Scene& scene) { return !scene.disparity.defined(); };
  auto chosen = name ? std::ranges::find(scenes, *name, &Scene::name) : std::ranges::find_if(scenes, lacks_answers);
  examples::require(!name || chosen != scenes.end(), "there is no scene named " + name.value_or(""));
  if (chosen == scenes.end()) chosen = scenes.begin() + 1;
  Scene test = std::move(*chosen);
  scenes.erase(chosen);
  std::erase_if(scenes, lacks_answers);
  examples::require(!scenes.empty(), "no scene beside " + test.name + " has a disparity.png to train on");
  return test;
}

void run(const Flags& flags) {
  const Device device = Device::parse(flags.device);
  std::vector<Scene> scenes = flags.data ? load_scenes(examples::users_path(*flags.data)) : generate_scenes();
  const Scene test = hold_out(scenes, flags.test);
  const bool has_answers = test.disparity.defined();
  const std::filesystem::path folder = examples::output_folder(flags.out);
  std::cout << flags.data.value_or("Generated scenes, not real data (docs/examples.md says where to get some)")
            << ":\ntraining on " << scenes.size() << ", testing on " << test.name << ", on " << device << '\n'
            << std::fixed << std::setprecision(3);

  if (has_answers) {
    for (const int tolerance : {1, 3})
      std::cout << "constant_within_" << tolerance << "px=" << best_constant_share(tolerance, test.disparity) << '\n';
    report("block_matching", test, [&] { return match_blocks(test, 64); });
  }
  Tensor found;
  for (const Search search : {Search::dense, Search::quadtree}) {
    if (search == Search::dense && !has_answers) continue;  // It is there only to be compared with.
    manual_seed(flags.seed);
    Matcher model(search, flags.topk);
    model.to(device);
    const auto find = [&] { return predict(model, test, device); };
    if (search == Search::quadtree && has_answers) report("untrained", test, find);
    train(model, scenes, flags.steps, device);
    found = report(search == Search::dense ? "dense" : "quadtree", test, find)[0];
    examples::unless_diverged(sum(found).item<double>());
  }
  const Tensor white = has_answers ? amax(test.disparity) : sort(flatten(found)).values[found.numel() * 49 / 50];
  std::vector<Tensor> panels{mean(test.left, 0) / 255, found / white};
  if (has_answers) panels.push_back(test.disparity[0] / white);
  for (const char* name : {"predicted_disparity.png", "predicted_disparity.npy"}) examples::set_aside(folder / name);
  examples::save_png(folder / "predicted_disparity.png", panels);
  save_npy(folder / "predicted_disparity.npy", found);
  std::cout << "Wrote QuadTree's predicted_disparity.npy and predicted_disparity.png in " << folder.string() << '\n';
}

void declare(CLI::App& app, Flags& flags) {
  app.description(
      "Trains a stereo matcher with QuadTree attention and with dense attention, and tests both on a scene that they "
      "never saw.");
  app.add_option("--data", flags.data, "Folders with left.png, right.png and disparity.png (default: generated scenes)")
      ->type_name("DIR");
  app.add_option("--test", flags.test,
                 "The folder to hold out (default: one without disparity.png, or the second by name)")
      ->type_name("NAME");
  app.add_option("--steps", flags.steps, "For each model")->check(CLI::Range(1, 1000000))->capture_default_str();
  app.add_option("--topk", flags.topk, "The keys that QuadTree keeps at each level")
      ->check(CLI::Range(1, 1024))
      ->capture_default_str();
  examples::add_common_flags(app, flags);
  app.add_option("--out", flags.out, "The folder for predicted_disparity.npy and .png")
      ->type_name("DIR")
      ->capture_default_str();
  app.footer(
      "The pictures have 8 bits, and are read as they are stored, whatever gamma they claim. In disparity.png, 0 "
      "is unknown. The grey levels for one pixel of disparity come from an optional scale.txt, or else are "
      "Middlebury's for the folder's name. For any other name they are 4, with a warning. A scene without "
      "disparity.png only gets a prediction, which is in pixels.\n\n"
      "The baselines are the best constant disparity, and the matching of 9 x 9 blocks over shifts of up to 64 "
      "pixels.");
}

}  // namespace
}  // namespace stereo_matching

int main(int argc, char** argv) {
  return examples::run_main(argc, argv, "stereo_matching", stereo_matching::declare, stereo_matching::run);
}
