#include "examples/protein_contacts/family.h"

#include <algorithm>
#include <cctype>

#include "examples/common/text_file.h"

namespace protein_contacts {
namespace {

using examples::require;
using std::int64_t;

using Sequences = std::vector<std::string>;

bool is_residue(unsigned char letter) { return std::isalpha(letter) != 0; }

/// HH-suite keeps structures, confidences and a consensus in records that look like proteins.
bool is_annotation(const std::string& heading) {
  const std::string name = heading.substr(0, heading.find_first_of(" \t"));
  for (const char* kind : {">ss_dssp", ">sa_dssp", ">aa_dssp", ">ss_pred", ">ss_conf", ">aa_pred", ">Consensus"}) {
    if (name.starts_with(kind)) return true;
  }
  return name.ends_with("_consensus");
}

Sequences read_sequences(const std::filesystem::path& path) {
  Sequences sequences;
  bool is_skipping = false;
  for (const std::string& line : examples::read_lines(path)) {
    if (line[0] == '#' || line[0] == ';') continue;
    if (line[0] == '>') {
      is_skipping = is_annotation(line);
      if (!is_skipping) sequences.emplace_back();
    } else if (!is_skipping) {
      require(!sequences.empty(),
              path.string() + " must begin with a line that starts with >, not " + line.substr(0, 40));
      std::ranges::copy_if(line, std::back_inserter(sequences.back()),
                           [](char letter) { return is_residue(letter) || letter == '-' || letter == '.'; });
    }
  }
  require(sequences.size() > 1, path.string() + " needs at least 2 sequences");
  return sequences;
}

/// Lower-case letters and dots are insertions in A3M and A2M, but residues and gaps in FASTA, whose first sequence may
/// have gaps too. These are the readings under which the sequences are aligned; they differ in length.
std::vector<Sequences> read_alignments(const std::filesystem::path& path) {
  const Sequences fasta = read_sequences(path);
  Sequences a3m = fasta;
  for (std::string& sequence : a3m)
    std::erase_if(sequence, [](char letter) { return letter == '.' || (letter >= 'a' && letter <= 'z'); });
  const auto aligned = [](const Sequences& all) {
    const auto fits = [&](const std::string& sequence) {
      return sequence.size() == all[0].size() && !sequence.empty();
    };
    return std::ranges::find_if_not(all, fits) - all.begin();
  };
  const int64_t count = std::ssize(fasta), most = std::max(aligned(a3m), aligned(fasta));
  require(most == count, path.string() + " is not aligned: sequence " + std::to_string(most + 1) +
                             (most == 0 ? " is empty" : " is not as long as the first"));
  if (aligned(fasta) < count) return {a3m};
  Sequences ungapped(count);
  for (int64_t i = 0; i < count; ++i) {
    for (std::size_t at = 0; at < fasta[0].size(); ++at) {
      if (is_residue(fasta[0][at])) ungapped[i] += fasta[i][at];
    }
  }
  if (aligned(a3m) < count) return {fasta, ungapped};
  return {a3m, fasta, ungapped};
}

Tensor read_contacts(const std::filesystem::path& path) {
  const Tensor stored = to(load_npy(path), DType::f64);
  require(stored.dim() == 2 && stored.size(0) == stored.size(1), path.string() + " must be square");
  require(all(eq(stored, 1) | eq(stored, 0) | eq(stored, -1)).item<bool>(),
          path.string() + " must hold only 1, 0 and -1; turn distances into contacts with distances < 8");
  // Only the pairs below the diagonal are scored.
  const Tensor lost = eq(transpose(stored, 0, 1), 1) & ne(stored, 1) & to_dense(patterns::causal(stored.size(0)));
  require(!any(lost).item<bool>(), path.string() + " has contacts only above its diagonal; make it symmetric");
  return to(stored, DType::i64);
}

}  // namespace

Family load_family(const std::filesystem::path& folder) {
  const std::vector<Sequences> readings = read_alignments(folder / "msa.fasta");
  const Tensor contacts =
      std::filesystem::exists(folder / "contacts.npy") ? read_contacts(folder / "contacts.npy") : Tensor();
  const int64_t length = contacts.defined() ? contacts.size(0) : std::ssize(readings.back()[0]);
  const auto fitting = std::ranges::find(readings, length, [](const auto& all) { return std::ssize(all[0]); });
  require(fitting != readings.end(), "contacts.npy must have a row and a column for each of the " +
                                         std::to_string(readings[0][0].size()) + " residues");
  require(length >= 12, "msa.fasta needs sequences of at least 12 residues");
  // Any other letter is a gap.
  constexpr std::string_view kAminoAcids = "ACDEFGHIKLMNPQRSTVWY";
  std::vector<int64_t> letters;
  for (const std::string& sequence : *fitting) {
    for (const char letter : sequence)
      letters.push_back(std::min(kAminoAcids.find(static_cast<char>(std::toupper(letter))), kAminoAcids.size()));
  }
  return {tensor(letters, {fitting->size(), length}), contacts};
}

Family generate_family() {
  constexpr int64_t kSequences = 1000, kLength = 48, kHalf = kLength / 2;
  Generator generator(0);
  // Like a hairpin's strands, the second half runs back along the first. It is turned, to keep the pairs far apart.
  const Tensor partners = cat({arange(kHalf / 2 - 1, -1, -1), arange(kHalf - 1, kHalf / 2 - 1, -1)});
  const Tensor first = randint(0, kLetters - 1, {kSequences, kHalf}, generator),
               noise = randint(0, kLetters - 1, first.shape(), generator);
  const Tensor second =
      where(rand(first.shape(), generator) < 0.6, kLetters - 2 - index_select(first, 1, partners), noise);
  const Pattern touching = Pattern::from_coo(arange(kHalf, kLength), partners, {kLength, kLength});
  return {cat({first, second}, 1), to(to_dense(patterns::symmetrize(touching)), DType::i64)};
}

Tensor sequence_weights(const Tensor& alignment) {
  const Tensor letters = flatten(to(one_hot(alignment, kLetters), DType::f32), 1);
  std::vector<Tensor> crowds;
  for (const Tensor& some : split(letters, 1024))
    crowds.push_back(sum(linear(some, letters) >= 0.8 * static_cast<double>(alignment.size(1)), 1));
  return 1 / to(cat(crowds), DType::f32);
}

}  // namespace protein_contacts
