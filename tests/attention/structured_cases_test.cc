// The fused slice ops, ops on images, Evoformer attention and QuadTree attention, against plain loops.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/support/op_case.h"

namespace lacuna::test {
namespace {

using Line = std::vector<double>;

double dot(const Line& a, const Line& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

OpCase scaled_add(const std::string& name, const Shape& shape, const std::optional<Shape>& scaling, bool in_place) {
  const Index index{3, 0, 3, 1, 3};
  std::vector<Input> inputs{{shape}, {shape}};
  inputs[1].shape[0] = 5;
  if (scaling) inputs.push_back({*scaling});
  return {name, inputs,
          [=](const Tensors& x) {
            const IndexAddOptions options{scaling ? x[2] : Tensor(), 0.73};
            return in_place ? scaled_index_add_(clone(x[0]), tensor(index, x[0].device()), x[1], options)
                            : scaled_index_add(x[0], tensor(index, x[0].device()), x[1], options);
          },
          [=](const Arrays& x) {
            return Array(x[0].shape, [&](const Index& i) {
              double value = x[0](i);
              for (int64_t j = 0; j < 5; ++j)
                value += index[j] == i[0] ? 0.73 * x[1](with(i, 0, j)) * (scaling ? x[2](i) : 1) : 0;
              return value;
            });
          }};
}

OpCase selected(const std::string& name, const std::vector<Input>& sources, const std::vector<Index>& indices) {
  return {name, sources,
          [=](const Tensors& x) {
            Tensors lists;
            for (const Index& index : indices) lists.push_back(tensor(index, x[0].device()));
            return index_select_cat(x, lists);
          },
          [=](const Arrays& x) {
            Line values;
            for (std::size_t t = 0; t < x.size(); ++t) {
              const Array picked(with(x[t].shape, 0, std::ssize(indices[t])),
                                 [&](const Index& i) { return x[t](with(i, 0, indices[t][i[0]])); });
              values.insert(values.end(), picked.values.begin(), picked.values.end());
            }
            return Array({std::ssize(values)}, values);
          }};
}

OpCase convolution(const std::string& name, const Shape& filter, Conv2dOptions o) {
  return {name,
          {{{2, filter[1] * o.groups, 7, 6}}, {filter}, {{filter[0]}}},
          [=](const Tensors& x) { return conv2d(x[0], x[1], x[2], o); },
          [=](const Arrays& x) {
            return Array({2, filter[0], (7 + 2 * o.padding - filter[2]) / o.stride + 1,
                          (6 + 2 * o.padding - filter[3]) / o.stride + 1},
                         [&](const Index& i) {
                           const Array terms({filter[1], filter[2], filter[3]}, [&](const Index& t) {
                             const int64_t row = i[2] * o.stride + t[1] - o.padding,
                                           column = i[3] * o.stride + t[2] - o.padding;
                             if (row < 0 || row >= 7 || column < 0 || column >= 6) return 0.0;
                             return x[0]({i[0], i[1] / (filter[0] / o.groups) * filter[1] + t[0], row, column}) *
                                    x[1]({i[1], t[0], t[1], t[2]});
                           });
                           return total(terms.values) + x[2]({i[1]});
                         });
          }};
}

std::vector<OpCase> slices_and_images() {
  return {
      scaled_add("scaled_index_add", {6, 40, 16}, Shape(16), false),
      scaled_add("scaled_index_add_in_place", {4, 3, 5}, Shape(3, 5), true),
      scaled_add("scaled_index_add_of_numbers", {4}, Shape(), false),
      scaled_add("scaled_index_add_unscaled", {4, 24}, {}, true),
      scaled_add("scaled_index_add_empty", {4, 0}, Shape(0), false),
      selected("index_select_cat", {{{3, 16}}, {{2, 8}}, {{4, 2, 4}}}, {{2, 0, 1, 2}, {}, {3}}),
      selected("index_select_cat_odd", {{{3, 0}}, {{5}}, {{0, 2}}, {{2, 7}}}, {{1}, {4, 4}, {}, {1, 0}}),
      convolution("conv2d", {4, 3, 3, 2}, {.stride = 2, .padding = 1}),
      convolution("conv2d_grouped", {6, 2, 1, 3}, {.groups = 2}),
      convolution("conv2d_depthwise", {5, 1, 3, 3}, {.padding = 1, .groups = 5}),
      {"avg_pool2d",
       {{{2, 3, 5, 4}}},
       [](const Tensors& x) { return avg_pool2d(x[0], 2); },
       [](const Arrays& x) {
         return Array({2, 3, 2, 2}, [&](const Index& i) {
           return total(Array({2, 2},
                              [&](const Index& t) { return x[0]({i[0], i[1], 2 * i[2] + t[0], 2 * i[3] + t[1]}); })
                            .values) /
                  4;
         });
       }},
      {"upsample_nearest2d",
       {{{2, 3, 2, 4}}},
       [](const Tensors& x) { return upsample_nearest2d(x[0], 3); },
       [](const Arrays& x) {
         return Array({2, 3, 6, 12}, [&](const Index& i) { return x[0]({i[0], i[1], i[2] / 3, i[3] / 3}); });
       }},
  };
}

OpCase evoformer(const std::string& name, const Shape& shape, bool has_mask, bool has_pair) {
  const int64_t length = shape[2];
  std::vector<Input> inputs(3, {shape, -1.5, 1.5});
  if (has_mask) inputs.push_back({{shape[0], shape[1], 1, 1, length}});
  if (has_pair) inputs.push_back({{shape[0], 1, shape[3], length, length}});
  return {name, inputs,
          [=](const Tensors& x) {
            return evoformer_attention(x[0], x[1], x[2], {has_mask ? x[3] : Tensor(), has_pair ? x.back() : Tensor()});
          },
          [=](const Arrays& x) {
            Line weights;
            return Array(x[0].shape, [&](const Index& i) {
              const auto score = [&](const Index& j) {
                const Index at{i[0], i[1], i[3], i[2], j[0]};
                return dot(x[0].line(i, 4), x[1].line(with(i, 2, j[0]), 4)) / std::sqrt(shape[4]) +
                       (has_mask ? x[3](at) : 0) + (has_pair ? x.back()(at) : 0);
              };
              if (i[4] == 0) weights = softmax_of(Array({length}, score).values);
              return dot(weights, x[2].line(i, 2));
            });
          },
          true};
}

int64_t listed_key(const Index& i) {
  return (i[0] + 3 * i[1] + i.end()[-2] * i.end()[-2] + 2 * i.back() + (i.size() == 5 ? i[2] : 0)) % 6;
}

Tensor listed_keys(const Index& shape, Device device) {
  return to(tensor(Array(shape, [](const Index& i) { return static_cast<double>(listed_key(i)); }).values, shape),
            {DType::i64, device});
}

/// One query's way down the levels. The inputs are q, k and v of each level, then B's logits and position biases.
struct Descent {
  const Arrays& x;
  int levels;
  int64_t topk;
  bool splits;

  struct Key {
    int64_t row, column;
    double weight;
  };

  double score(int level, const Index& query, const Key& key) const {
    const Line q = x[3 * level].line(query, 4);
    const double product =
        dot(q, x[3 * level + 1].line({query[0], key.row, key.column, query[3], 0}, 4)) / std::sqrt(q.size());
    if (splits) return product;
    return product + x[3 * levels + 1 + level]({query[3], std::clamp<int64_t>(key.row - query[1], -1, 1) + 1,
                                                std::clamp<int64_t>(key.column - query[2], -2, 2) + 2});
  }

  void weigh(int level, const Index& query, std::vector<Key>& keys) const {
    const std::size_t group = splits && level > 0 ? 4 : keys.size();
    for (std::size_t first = 0; first < keys.size(); first += group) {
      const Line shares = softmax_of(Array({static_cast<int64_t>(group)}, [&](const Index& c) {
                                       return score(level, query, keys[first + c[0]]);
                                     }).values);
      for (std::size_t c = 0; c < group; ++c)
        keys[first + c].weight = shares[c] * (splits ? keys[first + c].weight : 1);
    }
    std::ranges::stable_sort(keys, std::greater(), &Key::weight);
  }

  double operator()(const Index& i) const {
    std::vector<Key> keys(x[1].size(1) * x[1].size(2));
    for (int64_t c = 0; c < std::ssize(keys); ++c) keys[c] = {c / x[1].size(2), c % x[1].size(2), 1};
    double out = 0;
    for (int level = 0; level < levels; ++level) {
      weigh(level, {i[0], i[1] >> (levels - 1 - level), i[2] >> (levels - 1 - level), i[3], 0}, keys);
      std::vector<Key> children;
      for (int64_t c = 0; c < std::ssize(keys); ++c) {
        const auto [row, column, weight] = keys[c];
        const bool is_kept = level + 1 < levels && c < topk;
        for (int child = 0; is_kept && child < 4; ++child)
          children.push_back({2 * row + child / 2, 2 * column + child % 2, weight});
        out += x[3 * level + 2]({i[0], row, column, i[3], i[4]}) * weight *
               (!splits   ? softmax_of(x[3 * levels].values)[level]
                : is_kept ? 0
                          : 1);
      }
      keys = children;
    }
    return out;
  }
};

OpCase quadtree(const std::string& name, int levels, int topk, bool splits, int64_t width) {
  std::vector<Input> inputs;
  for (int level = 0; level < levels; ++level) {
    inputs.insert(inputs.end(), {{{2, 1 << level, 2 << level, 2, width}},
                                 {{2, 4 << level, 3 << level, 2, width}},
                                 {{2, 4 << level, 3 << level, 2, 2}}});
  }
  if (!splits) inputs.push_back({{levels}});
  if (!splits) inputs.insert(inputs.end(), levels, {{2, 3, 5}});
  return {
      name, inputs,
      [=](const Tensors& x) {
        std::vector<QuadTreeLevel> pyramid(levels);
        for (int level = 0; level < levels; ++level)
          pyramid[level] = {x[3 * level], x[3 * level + 1], x[3 * level + 2]};
        const std::vector<int> kept(levels - 1, topk);
        return splits ? quadtree_attention_a(pyramid, kept)
                      : quadtree_attention_b(pyramid, kept, x[3 * levels],
                                             {.position_biases = {x.end() - levels, x.end()}});
      },
      [=](const Arrays& x) { return Array(with(x[3 * levels - 3].shape, 4, 2), Descent{x, levels, topk, splits}); }};
}

std::vector<OpCase> attentions() {
  return {
      evoformer("evoformer", {2, 2, 66, 1, 8}, true, true),
      evoformer("evoformer_tiles_of_16", {1, 3, 16, 2, 32}, true, true),
      evoformer("evoformer_odd_rows", {1, 5, 50, 2, 8}, false, true),
      evoformer("evoformer_many_rows", {2, 17, 19, 2, 4}, true, true),
      evoformer("evoformer_short", {1, 2, 3, 2, 5}, true, true),
      evoformer("evoformer_of_one", {1, 2, 1, 2, 5}, true, true),
      evoformer("evoformer_mask_alone", {1, 2, 30, 2, 4}, true, false),
      evoformer("evoformer_wide", {1, 2, 9, 1, 136}, false, true),
      {"quadtree_scores",
       {{{2, 3, 4, 9, 12}}, {{2, 6, 9, 12}}},
       [](const Tensors& x) { return quadtree_scores(x[0], x[1], listed_keys({2, 3, 35, 9}, x[0].device())); },
       [](const Arrays& x) {
         return Array({2, 3, 4, 35, 9}, [&](const Index& i) {
           return dot(x[0].line({i[0], i[1], i[2], i[4], 0}, 4),
                      x[1].line({i[0], listed_key({i[0], i[1], i[3], i[4]}), i[4], 0}, 3));
         });
       }},
      {"quadtree_aggregate",
       {{{2, 3, 2, 5, 2}}, {{2, 6, 2, 37}}},
       [](const Tensors& x) { return quadtree_aggregate(x[0], x[1], listed_keys({2, 3, 2, 5, 2}, x[0].device())); },
       [](const Arrays& x) {
         return Array({2, 3, 2, 2, 37}, [&](const Index& i) {
           return total(Array({5}, [&](const Index& c) {
                          const Index at{i[0], i[1], i[2], c[0], i[3]};
                          return x[0](at) * x[1]({i[0], listed_key(at), i[3], i[4]});
                        }).values);
         });
       }},
      quadtree("quadtree_a", 3, 3, true, 8),
      quadtree("quadtree_a_one_level", 1, 3, true, 3),
      quadtree("quadtree_a_keeping_all", 2, 99, true, 3),
      quadtree("quadtree_b", 3, 10, false, 9),
  };
}

const bool kRegistered =
    register_cases("SlicesAndImages", slices_and_images) && register_cases("StructuredAttention", attentions);

}  // namespace
}  // namespace lacuna::test
