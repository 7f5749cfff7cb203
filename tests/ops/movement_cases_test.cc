// Ops that rearrange elements: views, copies and indexing.

#include <algorithm>

#include "tests/support/op_case.h"

namespace lacuna::test {
namespace {

/// An op on one input [4, 5, 6], whose element at i comes from `source(i)`.
OpCase moved(const std::string& name, const std::function<Tensor(const Tensor&)>& op, const Index& shape,
             Index (*source)(const Index&)) {
  return {name,
          {{{4, 5, 6}}},
          [op](const Tensors& x) { return op(x[0]); },
          [=](const Arrays& x) { return Array(shape, [&](const Index& i) { return x[0](source(i)); }); }};
}

OpCase regrouped(const std::string& name, const std::function<Tensor(const Tensor&)>& op, const Index& shape) {
  return {name,
          {{{4, 5, 6}}},
          [op](const Tensors& x) { return op(x[0]); },
          [shape](const Arrays& x) { return Array(shape, x[0].values); }};
}

std::vector<OpCase> shapes() {
  return {
      regrouped("reshape", [](auto& x) { return reshape(x, {2, -1, 3}); }, {2, 20, 3}),
      regrouped("flatten", [](auto& x) { return flatten(x, 1); }, {4, 30}),
      regrouped("unsqueeze_and_squeeze", [](auto& x) { return squeeze(unsqueeze(unsqueeze(x, -1), 1), 1); },
                {4, 5, 6, 1}),
      regrouped("clone", [](auto& x) { return clone(x); }, {4, 5, 6}),
      regrouped("to", [](auto& x) { return to(to(x, TensorOptions(DType::f64, Device::cpu())), x.options()); },
                {4, 5, 6}),
      moved(
          "transpose", [](auto& x) { return contiguous(transpose(x, 0, -1)); }, {6, 5, 4},
          [](const Index& i) { return Index{i[2], i[1], i[0]}; }),
      moved(
          "permute", [](auto& x) { return permute(x, {1, 2, 0}); }, {5, 6, 4},
          [](const Index& i) { return Index{i[2], i[0], i[1]}; }),
      moved(
          "slice", [](auto& x) { return slice(x, 2, -5, 100, 2); }, {4, 5, 3},
          [](const Index& i) { return with(i, 2, 1 + 2 * i[2]); }),
      moved(
          "slice_empty", [](auto& x) { return slice(x, 1, 3, 2); }, {4, 0, 6}, [](const Index& i) { return i; }),
      moved(
          "select", [](auto& x) { return select(x, 1, -2); }, {4, 6},
          [](const Index& i) { return Index{i[0], 3, i[1]}; }),
      moved(
          "expand", [](auto& x) { return expand(unsqueeze(x, 1), {2, -1, 3, 5, 6}); }, {2, 4, 3, 5, 6},
          [](const Index& i) { return Index{i[1], i[3], i[4]}; }),
      moved(
          "split_with_an_unused_piece",
          [](auto& x) {
            const Tensors pieces = split(x, 2, 1);
            return cat({pieces[2], pieces[0]}, 1);
          },
          {4, 3, 6}, [](const Index& i) { return with(i, 1, (i[1] + 4) % 5); }),
      {"cat",
       {{{2, 3}}, {{2, 0}}, {{2, 4}}},
       [](const Tensors& x) { return cat(x, -1); },
       [](const Arrays& x) {
         return Array({2, 7}, [&](const Index& i) { return i[1] < 3 ? x[0](i) : x[2]({i[0], i[1] - 3}); });
       }},
      {"stack",
       {{{2, 3}}, {{2, 3}}},
       [](const Tensors& x) { return stack(x, 1); },
       [](const Arrays& x) { return Array({2, 2, 3}, [&](const Index& i) { return x[i[1]]({i[0], i[2]}); }); }},
      {"pad_and_crop",
       {{{2, 4, 3}}},
       [](const Tensors& x) { return pad(x[0], {1, 2, -1, 1}, 9); },
       [](const Arrays& x) {
         return Array({2, 4, 6}, [&](const Index& i) {
           return i[1] < 3 && i[2] >= 1 && i[2] < 4 ? x[0]({i[0], i[1] + 1, i[2] - 1}) : 9;
         });
       }},
  };
}

/// Positions below 5, with repeats.
int64_t position(const Index& i) {
  int64_t mixed = 1;
  for (const int64_t part : i) mixed = (mixed * 7 + part * part) % 5;
  return mixed;
}

Tensor positions(const Index& shape, const Tensor& beside, DType dtype = DType::i64) {
  const Array values(shape, [](const Index& i) { return static_cast<double>(position(i)); });
  return to(tensor(values.values, shape), TensorOptions(dtype, beside.device()));
}

/// x[0] plus each line of x[1] along dim 1, element j of which goes to `target(index, j)`.
Array added(const Arrays& x, int64_t (*target)(const Index&, int64_t)) {
  return {x[0].shape, [&](const Index& i) {
            double value = x[0](i);
            for (int64_t j = 0; j < x[1].size(1) && i[0] < x[1].size(0); ++j)
              value += target(i, j) == i[1] ? x[1](with(i, 1, j)) : 0;
            return value;
          }};
}

OpCase top(const std::string& name, int64_t k, TopKOptions options) {
  return {name,
          {{{3, 40, 7}}},
          [=](const Tensors& x) { return topk(x[0], k, options).values; },
          [=](const Arrays& x) {
            return Array(with(x[0].shape, options.dim, k), [&](const Index& i) {
              std::vector<double> line = x[0].line(i, options.dim);
              std::ranges::sort(line);
              return options.largest ? line.rbegin()[i[options.dim]] : line[i[options.dim]];
            });
          }};
}

std::vector<OpCase> indexing() {
  return {
      moved(
          "gather", [](auto& x) { return gather(x, 1, positions({3, 9, 6}, x)); }, {3, 9, 6},
          [](const Index& i) { return with(i, 1, position(i)); }),
      moved(
          "index_select", [](auto& x) { return index_select(x, -1, positions({11}, x, DType::i32)); }, {4, 5, 11},
          [](const Index& i) { return with(i, 2, position({i[2]})); }),
      moved(
          "index_select_nothing", [](auto& x) { return index_select(x, 0, positions({0}, x)); }, {0, 5, 6},
          [](const Index& i) { return i; }),
      moved(
          "take",
          [](auto& x) { return take(permute(x, {1, 2, 0}), {positions({7, 1}, x), positions({3}, x, DType::i32)}); },
          {7, 3, 4}, [](const Index& i) { return Index{i[2], position({i[0], 0}), position({i[1]})}; }),
      {"embedding",
       {{{5, 72}}},
       [](const Tensors& x) { return embedding(positions({3, 7}, x[0]), x[0]); },
       [](const Arrays& x) {
         return Array({3, 7, 72}, [&](const Index& i) { return x[0]({position({i[0], i[1]}), i[2]}); });
       }},
      {"scatter_add",
       {{{4, 5, 3}}, {{3, 8, 3}}},
       [](const Tensors& x) { return scatter_add(x[0], 1, positions({3, 8, 3}, x[0]), x[1]); },
       [](const Arrays& x) { return added(x, [](const Index& i, int64_t j) { return position(with(i, 1, j)); }); }},
      {"index_add",
       {{{2, 5, 3}}, {{2, 600, 3}}},
       [](const Tensors& x) { return index_add(x[0], 1, positions({600}, x[0]), x[1]); },
       [](const Arrays& x) { return added(x, [](const Index& /*i*/, int64_t j) { return position({j}); }); }},
      top("topk", 5, {.dim = 1}),
      top("topk_smallest", 7, {.dim = 2, .largest = false}),
  };
}

const bool kRegistered = register_cases("Movements", shapes) && register_cases("Indexing", indexing);

}  // namespace
}  // namespace lacuna::test
