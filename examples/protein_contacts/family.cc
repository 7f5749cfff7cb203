#include "examples/protein_contacts/family.h"

#include <algorithm>
#include <cctype>
#include <fstream>

#include "examples/common/files.h"

namespace protein_contacts {
namespace {

using examples::require;
using std::int64_t;

/// Lower-case letters and dots are insertions, as in the A3M format, and any other unknown letter is a gap.
Tensor read_alignment(const std::filesystem::path& path) {
  constexpr std::string_view kAminoAcids = "ACDEFGHIKLMNPQRSTVWY";
  std::ifstream file(path);
  require(file.good(), "cannot read " + path.string());
  std::vector<std::vector<int64_t>> sequences;
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("\xef\xbb\xbf")) line.erase(0, 3);
    if (line.starts_with('>')) {
      sequences.emplace_back();
      continue;
    }
    for (const char letter : line) {
      if (std::isupper(static_cast<unsigned char>(letter)) == 0 && letter != '-') continue;
      require(!sequences.empty(), path.string() + " must begin with a line that starts with >");
      sequences.back().push_back(static_cast<int64_t>(std::min(kAminoAcids.find(letter), kAminoAcids.size())));
    }
  }
  require(sequences.size() > 1 && sequences[0].size() >= 12,
          path.string() + " needs at least 2 sequences of at least 12 residues");
  std::vector<int64_t> letters;
  for (std::size_t i = 0; i < sequences.size(); ++i) {
    require(sequences[i].size() == sequences[0].size(),
            path.string() + " is not aligned: sequence " + std::to_string(i + 1) + " is not as long as the first");
    letters.insert(letters.end(), sequences[i].begin(), sequences[i].end());
  }
  return tensor(letters, {sequences.size(), sequences[0].size()});
}

}  // namespace

Family load_family(const std::filesystem::path& folder) {
  const Tensor alignment = read_alignment(folder / "msa.fasta"),
               contacts = to(load_npy(folder / "contacts.npy"), DType::i64);
  const int64_t length = alignment.size(1);
  require(contacts.shape() == Shape(length, length),
          "contacts.npy must have a row and a column for each of the " + std::to_string(length) + " residues");
  return {alignment, contacts};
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
  const Tensor one_hot = flatten(embedding(alignment, eye(kLetters, alignment.device())), 1);
  std::vector<Tensor> crowds;
  for (const Tensor& some : split(one_hot, 1024))
    crowds.push_back(sum(linear(some, one_hot) >= 0.8 * static_cast<double>(alignment.size(1)), 1));
  return 1 / to(cat(crowds), DType::f32);
}

}  // namespace protein_contacts
