#pragma once

#include "examples/protein_contacts/family.h"

namespace protein_contacts {

/// One layer of the Evoformer's row attention, which guesses hidden residues from the others of their sequence.
///
/// Residues that touch in the folded protein mutate together, so they are the best clues to each other. The layer can
/// learn where to look only in its pair bias, which all sequences share: that bias becomes a map of the contacts.
class ResidueModel : public nn::Module {
 public:
  /// The token of a hidden residue.
  static constexpr std::int64_t kHidden = kLetters;

  explicit ResidueModel(std::int64_t length)
      : pair_bias(add_parameter("pair_bias", zeros({kHeads, length, length}))),
        preferences_(add_parameter("preferences", zeros({length, kLetters}))) {
    add_module("values", values_);
    add_module("head", head_);
  }

  /// Scores [sequences, L, letters] for tokens [sequences, L].
  Tensor operator()(const Tensor& tokens) const {
    const Tensor v = reshape(values_(tokens), {1, tokens.size(0), tokens.size(1), kHeads, kHeadWidth});
    const Tensor nothing = slice(detach(v), -1, 0, 0);  // Queries and keys of width 0 leave the bias alone to decide.
    return head_(flatten(squeeze(evoformer_attention(nothing, nothing, v, {.pair = pair_bias}), 0), 2)) + preferences_;
  }

  /// [L, L]: how much two residues attend to each other, less what their attention to all others would predict
  /// (the average-product correction of Dunn, Wahl and Gloor, 2008).
  Tensor contact_scores() const {
    const Tensor attention = mean(softmax(detach(pair_bias)), 0);
    const Tensor both_ways =
        (attention + transpose(attention, 0, 1)) * (1 - eye(attention.size(0), attention.options()));
    return both_ways - sum(both_ways, 0) * sum(both_ways, 1, {.keepdim = true}) / sum(both_ways);
  }

  const Tensor pair_bias;

 private:
  static constexpr std::int64_t kHeads = 16, kHeadWidth = 16;

  const Tensor preferences_;  // Each position's own taste in letters.
  nn::Embedding values_{kLetters + 1, kHeads* kHeadWidth};
  nn::Linear head_{kHeads * kHeadWidth, kLetters};
};

}  // namespace protein_contacts
