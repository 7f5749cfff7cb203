// Learns to match two views with QuadTree cross-attention, and compares it with dense attention. Read matcher.h first.

#include <algorithm>
#include <chrono>
#include <iomanip>

#include "examples/common/command_line.h"
#include "examples/common/pictures.h"
#include "examples/stereo_matching/matcher.h"
#include "examples/stereo_matching/scenes.h"

namespace stereo_matching {
namespace {

using std::int64_t;

struct Flags {
  std::optional<std::string> data, test;
  std::string out = ".", device = "best";
  int steps = 400;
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
    const Tensor truth = strips(scene.disparity);
    // The logarithm keeps pixels that the right view cannot see from swamping the rest.
    const Tensor loss = mean(where(truth > 0, log1p(abs(model(strips(scene.left), strips(scene.right)) - truth)), 0));
    optimizer.zero_grad();
    backward(loss);
    nn::clip_grad_norm_(model.parameters(), 1);
    optimizer.set_learning_rate(schedule(step));
    optimizer.step();
    if (step % 100 == 0) std::cout << "  step " << step << "  loss " << loss.item<double>() << '\n' << std::flush;
  }
}

/// Prints the share of the known pixels that are within 3 of the truth, and returns the disparity.
Tensor report(const std::string& name, const Matcher& model, const Scene& scene, Device device) {
  const NoGrad no_grad;
  const auto start = std::chrono::steady_clock::now();
  const Tensor whole = to(select(model(padded(scene.left, device), padded(scene.right, device)), 0, 0), Device::cpu());
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  Tensor found = slice(slice(whole, 1, 0, scene.left.size(1)), 2, 0, scene.left.size(2));
  const Tensor known = scene.disparity > 0;
  std::cout << name << "_within_3px="
            << sum(known & (abs(found - scene.disparity) <= 3)).item<double>() / sum(known).item<double>() << "  ("
            << taken.count() << " s)\n"
            << std::flush;
  return found;
}

void run(const Flags& flags) {
  const Device device = Device::parse(flags.device);
  std::vector<Scene> scenes = flags.data ? load_scenes(examples::users_path(*flags.data)) : generate_scenes();
  const auto held_out = flags.test ? std::ranges::find(scenes, *flags.test, &Scene::name) : scenes.begin() + 1;
  examples::require(held_out != scenes.end(), "there is no scene named " + flags.test.value_or(""));
  const Scene test = std::move(*held_out);
  scenes.erase(held_out);
  const std::filesystem::path picture = examples::output_folder(flags.out) / "predicted_disparity.png";
  std::cout << flags.data.value_or("Generated scenes, not real data (docs/examples.md says where to get some)")
            << ":\ntraining on " << scenes.size() << ", testing on " << test.name << ", on " << device << '\n'
            << std::fixed << std::setprecision(3);

  Tensor found;
  for (const Search search : {Search::dense, Search::quadtree}) {
    manual_seed(flags.seed);
    Matcher model(search);
    model.to(device);
    if (search == Search::quadtree) report("untrained", model, test, device);
    train(model, scenes, flags.steps, device);
    found = report(search == Search::dense ? "dense" : "quadtree", model, test, device);
  }
  const Tensor white = amax(test.disparity);
  examples::save_png(picture,
                     {mean(test.left, 0) / 255, squeeze(found / white, 0), squeeze(test.disparity / white, 0)});
  std::cout << "Wrote " << picture.string() << ": the left view, QuadTree's disparity and the true one\n";
}

void declare(CLI::App& app, Flags& flags) {
  app.description(
      "Trains a stereo matcher with QuadTree attention and with dense attention, and tests both on a scene that they "
      "never saw.");
  app.add_option("--data", flags.data, "Folders with left.png, right.png and disparity.png (default: generated scenes)")
      ->type_name("DIR");
  app.add_option("--test", flags.test, "The folder to hold out (default: the second by name)")->type_name("NAME");
  app.add_option("--steps", flags.steps, "For each model")->check(CLI::Range(1, 1000000))->capture_default_str();
  examples::add_common_flags(app, flags);
  app.add_option("--out", flags.out, "The folder for predicted_disparity.png")->type_name("DIR")->capture_default_str();
}

}  // namespace
}  // namespace stereo_matching

int main(int argc, char** argv) {
  return examples::run_main(argc, argv, "stereo_matching", stereo_matching::declare, stereo_matching::run);
}
