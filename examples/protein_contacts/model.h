#pragma once

#include <cmath>

#include "examples/protein_contacts/family.h"

namespace protein_contacts {

/// One layer of the Evoformer's row attention, which guesses each residue from the others of its sequence.
///
/// Residues that touch in the folded protein mutate together, so they are the best clues to each other. The layer can
/// learn where to look only in its pair bias, which all sequences share: that bias becomes a map of the contacts.
class ResidueModel : public nn::Module {
 public:
  /// `counts` [L, letters] says how often each letter stands at each position.
  explicit ResidueModel(const Tensor& counts)
      : pair_bias_(add_parameter("pair_bias", zeros({kHeads, counts.size(0), counts.size(0)}))),
        preferences_(add_parameter("preferences", log1p(counts))),
        votes_(add_parameter("votes", 0.1 * randn({kLetters, kHeads, kLetters}))) {}

  /// Scores [sequences, L, letters] for tokens [sequences, L].
  Tensor operator()(const Tensor& tokens) const {
    const Tensor v =
        reshape(embedding(tokens, flatten(votes_, 1)), {1, tokens.size(0), tokens.size(1), kHeads, kLetters});
    const Tensor nothing = slice(detach(v), -1, 0, 0);  // Queries and keys of width 0 leave the bias alone to decide.
    const Tensor pair = unsqueeze(unsqueeze(bias_on_others(), 0), 0);
    return sum(evoformer_attention(nothing, nothing, v, {.pair = pair})[0], 2) + preferences_;
  }

  /// The sum of the squares of all that a letter at one position adds to a score at another. Keeping it small stops
  /// the model from learning the sequences by heart.
  Tensor coupling() const {
    const Tensor attention = flatten(softmax(bias_on_others()), 1);
    return sum(linear(attention, attention) * einsum("ahb,agb->hg", {votes_, votes_}));
  }

  /// [L, L]: how much one residue attends to another.
  Tensor attention_map() const { return mean(softmax(detach(bias_on_others())), 0); }

 private:
  static constexpr std::int64_t kHeads = 32;

  /// A residue must not see itself.
  Tensor bias_on_others() const {
    return masked_fill(pair_bias_, eye(pair_bias_.size(1), {DType::boolean, pair_bias_.device()}), -INFINITY);
  }

  const Tensor pair_bias_;
  const Tensor preferences_;  // Each position's own taste in letters.
  const Tensor votes_;        // For each letter seen and each head, what it adds to each letter's score.
};

}  // namespace protein_contacts
