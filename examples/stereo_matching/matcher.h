#pragma once

#include <lacuna/lacuna.h>

#include <cmath>

namespace stereo_matching {

using namespace lacuna;

enum class Search { quadtree, dense };

/// Each cell of 2 x 2 left pixels attends to the right view, where the value of a cell is its column. The result of
/// the attention is therefore the column that matches, and the disparity is how far that is from the cell's own.
class Matcher : public nn::Module {
 public:
  /// A view's rows and columns must be multiples of this: the cell, halved for three coarser levels.
  static constexpr std::int64_t kMultiple = 16;

  /// QuadTree attention keeps the `topk` best keys of each level.
  Matcher(Search search, int topk) : search_(search), topk_(3, topk) {
    add_module("first", first_);
    add_module("second", second_);
    add_module("third", third_);
  }

  /// The disparity [B, 1, rows, columns] for views [B, 3, rows, columns].
  Tensor operator()(const Tensor& left, const Tensor& right) const {
    std::vector<QuadTreeLevel> levels = pyramid(left, right);
    // The mean of two likely columns is seldom a match, so the likeliest is made to stand out.
    levels.back().q = levels.back().q * 16;
    return upsample_nearest2d(local_median(disparities(levels)), 2);
  }

  /// The truth is 0 where it is unknown.
  Tensor loss(const Tensor& left, const Tensor& right, const Tensor& truth) const {
    const std::vector<QuadTreeLevel> levels = pyramid(left, right);
    // The logarithm keeps pixels that the right view cannot see from swamping the rest.
    Tensor total = mean(where(truth > 0, log1p(abs(upsample_nearest2d(disparities(levels), 2) - truth)), 0));
    for (const QuadTreeLevel& level : levels) total = total + row_loss(level, truth);
    return total;
  }

 private:
  static constexpr std::int64_t kFeatures = 30;
  static constexpr double kRowPenalty = 50;

  std::vector<QuadTreeLevel> pyramid(const Tensor& left, const Tensor& right) const {
    const Shape cells(left.size(0), left.size(2) / 2, left.size(3) / 2, 1, 1);
    const Tensor x = expand(reshape(arange(cells[2], left.options()), {-1, 1, 1}), cells);
    const Tensor y =
        expand(reshape(arange(-cells[1] / 2, cells[1] - cells[1] / 2, 1, left.options()), {-1, 1, 1, 1}), cells);
    // A match lies on the same row. These two further channels add a multiple of -(y_key - y_query)^2 to the score,
    // but for a term in y_query alone, which a softmax ignores.
    const Tensor q = cat({features(left) * exp(log_sharpness_), 2 * kRowPenalty * y, full_like(y, -kRowPenalty)}, -1);
    return quadtree_pyramid(q, cat({features(right), y, y * y}, -1), x, 4);
  }

  /// In pixels, for each cell.
  Tensor disparities(const std::vector<QuadTreeLevel>& levels) const {
    const auto& [q, k, x] = levels.back();
    const Tensor only_the_finest = tensor({-100.0F, -100.0F, -100.0F, 0.0F}, x.device());
    const Tensor matched =
        search_ == Search::dense ? dense(q, k, x) : quadtree_attention_b(levels, topk_, only_the_finest);
    return 2 * reshape(x - matched, {x.size(0), 1, x.size(1), x.size(2)});
  }

  /// Teaches a level to rank the true match first in its row, which is how the coarse ones learn what keys to keep.
  static Tensor row_loss(const QuadTreeLevel& level, const Tensor& truth) {
    const std::int64_t side = truth.size(2) / level.q.size(1);
    const auto by_cell = [&](const Tensor& picture) { return permute(avg_pool2d(picture, side), {0, 2, 3, 1}); };
    const Tensor columns = arange(level.q.size(2), truth.options());
    const Tensor match = unsqueeze(columns, 1) - by_cell(truth) / static_cast<double>(side);
    // The two columns on either side of the match share the target.
    const Tensor targets = where(by_cell(sign(truth)) > 0.999, relu(1 - abs(columns - match)), 0);
    return cross_entropy(einsum("byihd,byjhd->byij", {level.q, level.k}) / std::sqrt(kFeatures + 2), targets);
  }

  /// [B, rows / 2, columns / 2, one head, kFeatures]
  Tensor features(const Tensor& view) const {
    // Faint texture is as good a clue as strong texture.
    const Tensor detail = view - blurred(view);
    const Tensor hidden = gelu(first_(cat({(view - 128) / 64, detail / (blurred(abs(detail)) + 1)}, 1)));
    return unsqueeze(layer_norm(permute(third_(hidden + gelu(second_(hidden))), {0, 2, 3, 1})), 3);
  }

  static Tensor blurred(const Tensor& view) {
    const auto box = [&](const Tensor& x, std::int64_t rows, std::int64_t columns) {
      return conv2d(x, full({3, 1, rows, columns}, 0.2, x.options()), {}, {.groups = 3});
    };
    return box(box(with_edges(view, 2), 1, 5), 5, 1);
  }

  /// The map with its outermost rows and columns repeated this often.
  static Tensor with_edges(Tensor map, std::int64_t width) {
    for (const int dim : {2, 3}) {
      const Tensor places = arange(-width, map.size(dim) + width, 1, {DType::i64, map.device()});
      map = index_select(map, dim, clamp(places, 0, static_cast<double>(map.size(dim) - 1)));
    }
    return map;
  }

  /// Wrong matches lie far apart and right ones agree, so the median of 7 x 7 cells removes most of the former.
  static Tensor local_median(const Tensor& map) {
    constexpr std::int64_t kSide = 7;
    const Tensor wider = with_edges(map, kSide / 2);
    std::vector<Tensor> around;
    for (std::int64_t y = 0; y < kSide; ++y) {
      for (std::int64_t x = 0; x < kSide; ++x)
        around.push_back(slice(slice(wider, 2, y, y + map.size(2)), 3, x, x + map.size(3)));
    }
    return sort(stack(around), {.dim = 0}).values[kSide * kSide / 2];
  }

  static Tensor dense(const Tensor& q, const Tensor& k, const Tensor& v) {
    const auto tokens = [](const Tensor& map) { return flatten(map, 1, 3); };
    const auto one_head = [&](const Tensor& map) { return unsqueeze(tokens(map), 1); };
    return reshape(attention(one_head(q), one_head(k), one_head(v)), v.shape());
  }

  Search search_;
  std::vector<int> topk_;
  nn::Conv2d first_{6, 32, 6, {.stride = 2, .padding = 2}};
  nn::Conv2d second_{32, 32, 3, {.padding = 1}};
  nn::Conv2d third_{32, kFeatures, 3, {.padding = 1}};
  const Tensor log_sharpness_ = add_parameter("log_sharpness", full({}, 1));
};

}  // namespace stereo_matching
