// Finds which residues of a protein touch, from an alignment of its relatives alone. Read model.h first.

#include <fstream>
#include <iomanip>

#include "examples/common/command_line.h"
#include "examples/common/pictures.h"
#include "examples/protein_contacts/baselines.h"
#include "examples/protein_contacts/model.h"

namespace protein_contacts {
namespace {

using std::int64_t;

struct Flags {
  std::optional<std::string> data;
  std::string out = ".", device = "best";
  int steps = 300;
  std::uint64_t seed = 0;
};

/// It is never shown the contacts.
Tensor learn_map(const Tensor& alignment, const Tensor& weights, int steps) {
  constexpr int64_t kBatch = 64, kIgnored = -100;
  ResidueModel model(einsum("s,sla->la", {weights, to(one_hot(alignment, kLetters), DType::f32)}));
  model.to(alignment.device());
  // The more evidence there is, the less the penalty counts beside it.
  const double penalty = 2 / (sum(weights).item<double>() * static_cast<double>(alignment.size(1)));
  nn::AdamW optimizer(model.parameters(), {.weight_decay = 0});
  const nn::CosineSchedule schedule{.peak = 0.05, .total_steps = steps};
  for (int step = 1; step <= steps; ++step) {
    const Tensor batch = index_select(alignment, 0, multinomial(weights, kBatch, {.replacement = true}));
    // Gaps come in long stretches, so guessing them would teach it to look along the chain and not at contacts.
    const Tensor loss = cross_entropy(model(batch), where(ne(batch, kGap), batch, kIgnored));
    optimizer.zero_grad();
    backward(loss + penalty * model.coupling());
    optimizer.set_learning_rate(schedule(step - 1));
    optimizer.step();
    if (step == 1 || step % 100 == 0)
      std::cout << "step " << step << "  loss " << loss.item<double>() << '\n' << std::flush;
  }
  return model.attention_map();
}

/// A map made symmetric, less what each position's total would predict (the average-product correction of Dunn, Wahl
/// and Gloor, 2008).
Tensor corrected(const Tensor& map) {
  const Tensor both_ways = to(map + transpose(map, 0, 1), Device::cpu()) * (1 - eye(map.size(0)));
  return both_ways - sum(both_ways, 0) * sum(both_ways, 1, {.keepdim = true}) / clamp(sum(both_ways), 1e-30, INFINITY);
}

/// The pairs that a mask allows, as positions in the flattened map, best first.
Tensor ranked(const Tensor& scores, const Tensor& mask) {
  return topk(flatten(where(mask, scores, -INFINITY)), sum(mask).item<int64_t>()).indices;
}

/// `maps` is [3, L, L]: the model's, then the baselines'.
void write_pairs(const std::filesystem::path& path, const Tensor& maps, const Tensor& pairs) {
  const int64_t length = maps.size(1);
  const std::vector<float> scores = maps.to_vector<float>();
  examples::set_aside(path);
  std::ofstream file(path);
  file << "i,j,score,covariance,inverse_covariance\n";
  for (const int64_t pair : pairs.to_vector<int64_t>()) {
    file << pair / length + 1 << ',' << pair % length + 1;
    for (int map = 0; map < 3; ++map) file << ',' << scores[map * length * length + pair];
    file << '\n';
  }
  examples::require(file.flush().good(), "cannot write " + path.string());
}

void run(const Flags& flags) {
  const Device device = Device::parse(flags.device);
  const Family family = flags.data ? load_family(examples::users_path(*flags.data)) : generate_family();
  const int64_t length = family.alignment.size(1), wanted = length / 2;
  // Neighbours along the chain touch anyway, so only pairs at least 6 apart count.
  const Tensor far = ~to_dense(patterns::window(length, 5));
  const bool has_answers = family.contacts.defined();
  const Tensor counted = has_answers ? tril(far) & (family.contacts >= 0) : Tensor();
  examples::require(!has_answers || sum(counted).item<int64_t>() >= wanted,
                    "contacts.npy knows too few pairs that are at least 6 apart");
  const std::filesystem::path folder = examples::output_folder(flags.out);
  std::cout << flags.data.value_or("A generated family, not real data (docs/examples.md says where to get some)")
            << ":\n"
            << family.alignment.size(0) << " sequences of " << length << " residues, on " << device << '\n'
            << std::fixed << std::setprecision(3);

  manual_seed(flags.seed);
  const Tensor alignment = to(family.alignment, device), weights = sequence_weights(alignment);
  const Baselines baselines = find_baselines(alignment, weights);
  const Tensor maps = stack({corrected(learn_map(alignment, weights, flags.steps)), corrected(baselines.covariance),
                             corrected(baselines.inverse_covariance)});
  examples::unless_diverged(sum(maps[0]).item<double>());

  const Tensor pairs = ranked(maps[0], triu(far)),
               touching = has_answers ? to(eq(family.contacts, 1), DType::f32) : Tensor();
  write_pairs(folder / "predicted_contacts.csv", maps, pairs);
  const auto enlarged = [](const Tensor& ink) { return repeat_interleave(repeat_interleave(1 - ink, 4, 0), 4, 1); };
  std::vector<Tensor> panels{
      enlarged(where(far, maps[0] / abs(flatten(maps[0])[pairs[wanted - 1].item<int64_t>()]), 0))};
  if (has_answers) panels.push_back(enlarged(touching));
  examples::set_aside(folder / "contacts.png");
  examples::save_png(folder / "contacts.png", panels);
  std::cout << "Wrote predicted_contacts.csv and contacts.png in " << folder.string() << '\n';
  if (!has_answers) return;
  const auto precision = [&](int map, int64_t count) {
    return mean(index_select(flatten(touching), 0, ranked(maps[map], counted)[{0, count}])).item<double>();
  };
  std::cout << "chance=" << precision(0, length * length) << "\ncovariance=" << precision(1, wanted)
            << "\ninverse_covariance=" << precision(2, wanted) << "\nprecision=" << precision(0, wanted) << '\n';
}

void declare(CLI::App& app, Flags& flags) {
  app.description(
      "Learns to guess each residue of an alignment from the others, and reads contacts from the pair bias. Given the "
      "true ones, it ends with the share of its top L/2 pairs, at least 6 apart, that really touch.");
  app.add_option("--data", flags.data,
                 "A folder with msa.fasta, and perhaps contacts.npy (default: a generated family)")
      ->type_name("DIR");
  app.add_option("--steps", flags.steps, "Of 64 sequences each")->check(CLI::Range(1, 1000000))->capture_default_str();
  examples::add_common_flags(app, flags);
  app.add_option("--out", flags.out, "The folder for predicted_contacts.csv and contacts.png")
      ->type_name("DIR")
      ->capture_default_str();
  app.footer(
      "contacts.npy is [L, L], with 1 where two C-beta atoms are within 8 angstroms, 0 where they are not, and -1 "
      "if that is unknown.\n\n"
      "The alignment may be FASTA in either case, A2M or A3M. L tells whether lower-case letters, dots and the "
      "first sequence's gaps count as columns. Without contacts.npy, the columns are the first sequence's "
      "residues, or an A3M file's own. HH-suite's # line and its structure and consensus records are passed over.\n\n"
      "predicted_contacts.csv lists the pairs best first, numbered from 1. Beside the model's score it has the "
      "covariance of the two columns' letters, and its inverse with a ridge. All three get the same "
      "average-product correction.");
}

}  // namespace
}  // namespace protein_contacts

int main(int argc, char** argv) {
  return examples::run_main(argc, argv, "protein_contacts", protein_contacts::declare, protein_contacts::run);
}
