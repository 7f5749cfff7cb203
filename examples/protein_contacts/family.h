#pragma once

#include <lacuna/lacuna.h>

#include <filesystem>

namespace protein_contacts {

using namespace lacuna;

/// Twenty amino acids, then the gap.
inline constexpr std::int64_t kLetters = 21, kGap = 20;

/// Related proteins, aligned, and the structure of the first if it is known.
struct Family {
  Tensor alignment;  // [sequences, L] of letters' numbers.
  Tensor contacts;   // [L, L]: 1 where two residues touch, 0 where not, and -1 where it is unknown.
};

/// Reads msa.fasta, and contacts.npy if it is there.
Family load_family(const std::filesystem::path& folder);

/// A made-up family, in which each residue tends to be decided by the one that it touches.
Family generate_family();

/// 1 / the number of sequences that are at least 80% the same as each, so that a crowd of near copies counts once.
Tensor sequence_weights(const Tensor& alignment);

}  // namespace protein_contacts
