#pragma once

#include <lacuna/lacuna.h>

namespace stereo_matching {

using namespace lacuna;

enum class Search { quadtree, dense };

/// Each cell of 2 x 2 left pixels attends to the right view, where the value of a cell is its column. The result of
/// the attention is therefore the column that matches, and the disparity is how far that is from the cell's own.
class Matcher : public nn::Module {
 public:
  /// A view's rows and columns must be multiples of this: the cell, halved for three coarser levels.
  static constexpr std::int64_t kMultiple = 16;

  explicit Matcher(Search search) : search_(search) {
    add_module("first", first_);
    add_module("second", second_);
    add_module("third", third_);
  }

  /// The disparity [B, 1, rows, columns] for views [B, 3, rows, columns].
  Tensor operator()(const Tensor& left, const Tensor& right) const {
    const Shape cells(left.size(0), left.size(2) / 2, left.size(3) / 2, 1, 1);
    const Tensor x = expand(reshape(arange(cells[2], left.options()), {-1, 1, 1}), cells);
    const Tensor y =
        expand(reshape(arange(-cells[1] / 2, cells[1] - cells[1] / 2, 1, left.options()), {-1, 1, 1, 1}), cells);
    // A match lies on the same row. These two further channels add a multiple of -(y_key - y_query)^2 to the score,
    // but for a term in y_query alone, which a softmax ignores.
    const Tensor q = cat({features(left) * exp(log_sharpness_), 2 * kRowPenalty * y, full_like(y, -kRowPenalty)}, -1);
    const Tensor k = cat({features(right), y, y * y}, -1);
    const Tensor matched = search_ == Search::dense
                               ? dense(q, k, x)
                               : quadtree_attention_b(quadtree_pyramid(q, k, x, 4), {8, 8, 8}, level_logits_);
    return 2 * upsample_nearest2d(reshape(x - matched, {cells[0], 1, cells[1], cells[2]}), 2);
  }

 private:
  static constexpr std::int64_t kFeatures = 30;
  static constexpr double kRowPenalty = 50;

  /// [B, rows / 2, columns / 2, one head, kFeatures]
  Tensor features(const Tensor& view) const {
    const Tensor hidden = gelu(first_((view - 128) / 64));
    return unsqueeze(layer_norm(permute(third_(hidden + gelu(second_(hidden))), {0, 2, 3, 1})), 3);
  }

  static Tensor dense(const Tensor& q, const Tensor& k, const Tensor& v) {
    const auto tokens = [](const Tensor& map) { return flatten(map, 1, 3); };
    const auto one_head = [&](const Tensor& map) { return unsqueeze(tokens(map), 1); };
    return reshape(attention(one_head(q), one_head(k), one_head(v)), v.shape());
  }

  Search search_;
  nn::Conv2d first_{3, 32, 6, {.stride = 2, .padding = 2}};
  nn::Conv2d second_{32, 32, 3, {.padding = 1}};
  nn::Conv2d third_{32, kFeatures, 3, {.padding = 1}};
  const Tensor log_sharpness_ = add_parameter("log_sharpness", full({}, 1));
  // The finest level gives the answer. The others need a share too, or nothing would teach them which keys to keep.
  const Tensor level_logits_ = add_parameter("level_logits", tensor({-4.0F, -4.0F, -4.0F, 0.0F}));
};

}  // namespace stereo_matching
