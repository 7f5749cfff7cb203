// Finds which residues of a protein touch, from an alignment of its relatives alone. Read model.h first.

#include <iomanip>

#include "examples/common/command_line.h"
#include "examples/common/pictures.h"
#include "examples/protein_contacts/model.h"

namespace protein_contacts {
namespace {

using std::int64_t;

struct Flags {
  std::optional<std::string> data;
  std::string out = ".", device = "best";
  int steps = 600;
  std::uint64_t seed = 0;
};

/// It is never shown the contacts.
void train(const ResidueModel& model, const Tensor& alignment, int steps) {
  constexpr int64_t kBatch = 64, kIgnored = -100, kGap = kLetters - 1;
  const Tensor weights = sequence_weights(alignment);
  const nn::ParameterGroup pair{{{"pair_bias", model.pair_bias}}, /*weight_decay=*/0.2, /*learning_rate_scale=*/6};
  TensorMap others = model.parameters();
  others.erase("pair_bias");
  nn::AdamW optimizer({pair, nn::ParameterGroup{others}});
  const nn::CosineSchedule schedule{.peak = 0.01, .total_steps = steps};
  for (int step = 1; step <= steps; ++step) {
    // The first to arrive, after exponential waits at the sequences' weights, is a draw by weight.
    const Tensor batch =
        index_select(alignment, 0, argmin(-log(rand({kBatch, weights.numel()}, weights.options())) / weights, 1));
    const Tensor hidden = rand(batch.shape(), weights.options()) < 0.2;
    // Gaps come in long stretches, so guessing them would teach it to look along the chain and not at contacts.
    const Tensor targets = where(hidden & ne(batch, kGap), batch, kIgnored);
    const Tensor loss = cross_entropy(model(where(hidden, ResidueModel::kHidden, batch)), targets);
    optimizer.zero_grad();
    backward(loss);
    optimizer.set_learning_rate(schedule(step - 1));
    optimizer.step();
    if (step == 1 || step % 100 == 0)
      std::cout << "step " << step << "  loss " << loss.item<double>() << '\n' << std::flush;
  }
}

void run(const Flags& flags) {
  const Device device = Device::parse(flags.device);
  const Family family = flags.data ? load_family(examples::users_path(*flags.data)) : generate_family();
  const int64_t length = family.alignment.size(1), wanted = length / 2;
  // Neighbours along the chain touch anyway, so only pairs at least 6 apart count.
  const Tensor far = ~to_dense(patterns::window(length, 5)),
               counted = far & to_dense(patterns::causal(length)) & (family.contacts >= 0);
  examples::require(sum(counted).item<int64_t>() >= wanted,
                    "contacts.npy knows too few pairs that are at least 6 apart");
  const std::filesystem::path picture = examples::output_folder(flags.out) / "contacts.png";
  std::cout << flags.data.value_or("A generated family, not real data (docs/examples.md says where to get some)")
            << ":\n"
            << family.alignment.size(0) << " sequences of " << length << " residues, on " << device << '\n'
            << std::fixed << std::setprecision(3);

  manual_seed(flags.seed);
  ResidueModel model(length);
  model.to(device);
  train(model, to(family.alignment, device), flags.steps);

  const Tensor scores = to(model.contact_scores(), Device::cpu()), touching = to(eq(family.contacts, 1), DType::f32);
  const TopK best = topk(flatten(where(counted, scores, -1e30)), wanted);
  const auto enlarged = [](const Tensor& ink) {
    return flatten(upsample_nearest2d(1 - unsqueeze(unsqueeze(ink, 0), 0), 4), 0, 2);
  };
  examples::save_png(picture, {enlarged(where(far, scores / abs(amin(best.values)), 0)), enlarged(touching)});
  std::cout << "Wrote " << picture.string() << ": the predicted map beside the true one\n"
            << "chance=" << (sum(where(counted, touching, 0)) / sum(counted).item<double>()).item<double>() << '\n'
            << "precision=" << mean(index_select(flatten(touching), 0, best.indices)).item<double>() << '\n';
}

void declare(CLI::App& app, Flags& flags) {
  app.description(
      "Learns to fill in hidden residues of an alignment, reads contacts from the pair bias, and ends with the share "
      "of the top L/2 pairs, at least 6 apart, that really touch.");
  app.add_option("--data", flags.data, "A folder with msa.fasta and contacts.npy (default: a generated family)")
      ->type_name("DIR");
  app.add_option("--steps", flags.steps, "Of 64 sequences each")->check(CLI::Range(1, 1000000))->capture_default_str();
  examples::add_common_flags(app, flags);
  app.add_option("--out", flags.out, "The folder for contacts.png")->type_name("DIR")->capture_default_str();
}

}  // namespace
}  // namespace protein_contacts

int main(int argc, char** argv) {
  return examples::run_main(argc, argv, "protein_contacts", protein_contacts::declare, protein_contacts::run);
}
