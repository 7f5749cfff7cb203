// sddmm, spmm, the sparse softmax and the conversions, in both formats and with every kernel, against dense formulas.

#include <numeric>

#include "tests/support/op_case.h"

namespace lacuna::test {
namespace {

/// A pattern, kept as CSR if the block size is 0.
struct Storage {
  std::string name;
  Index shape;
  bool (*rule)(const Index&);
  int block_size = 0;

  Array mask() const {
    return {shape, [&](const Index& i) { return rule(i) ? 1 : 0; }};
  }
  Pattern pattern() const { return Pattern::from_dense(tensor(mask().values, shape)); }

  /// [batch..., P..., rows, columns]
  Shape dense_shape(Index batch, int64_t rows, int64_t columns) const {
    batch.insert(batch.end(), shape.begin(), shape.end());
    return with(with(batch, -2, rows), -1, columns);
  }
  int64_t height() const { return shape.end()[-2]; }
  int64_t width() const { return shape.back(); }

  /// Calls `op` with the Pattern or the BlockPattern.
  template <class Op>
  std::function<Tensor(const Tensors&)> with_pattern(const Op& op) const {
    return [*this, op, kept = std::make_shared<std::optional<Pattern>>()](const Tensors& x) {
      const Pattern own = kept->has_value() ? **kept : kept->emplace(pattern());
      return block_size == 0 ? op(x, own, own) : op(x, BlockPattern(own, block_size), own);
    };
  }
};

CsrTensor sparse(const Tensor& x, const Pattern& pattern) { return to_csr(x, pattern); }
BlockSparseTensor sparse(const Tensor& x, const BlockPattern& pattern) { return to_blocks(x, pattern); }

Array masked(const Array& x, const Array& mask, double fill = 0) {
  return {x.shape, [&](const Index& i) { return mask(i) != 0 ? x(i) : fill; }};
}

double dot(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Index sizes(const Shape& shape) { return {shape.begin(), shape.end()}; }

OpCase sddmm_case(const Storage& s, ProductKernel kernel, int64_t depth) {
  return {printed("sddmm_", s.name, "_", kernel),
          {{s.dense_shape({2}, s.height(), depth)}, {s.dense_shape({}, s.width(), depth)}},
          s.with_pattern([=](const Tensors& x, const auto& pattern, const Pattern& plain) {
            return to_dense(sddmm(x[0], x[1], pattern, {runnable(kernel, x[0], plain)}));
          }),
          [=](const Arrays& x) {
            const Array mask = s.mask();
            return Array(sizes(s.dense_shape({2}, s.height(), s.width())), [&](const Index& i) {
              return mask(i) == 0 ? 0 : dot(x[0].line(i, -1), x[1].line(with(i, -2, i.back()), -1));
            });
          }};
}

OpCase spmm_case(const Storage& s, ProductKernel kernel, int64_t depth) {
  return {printed("spmm_", s.name, "_", kernel),
          {{s.shape}, {s.dense_shape({2}, s.width(), depth)}},
          s.with_pattern([=](const Tensors& x, const auto& pattern, const Pattern& plain) {
            return spmm(sparse(x[0], pattern), x[1], {runnable(kernel, x[0], plain)});
          }),
          [=](const Arrays& x) {
            const Array matrix = masked(x[0], s.mask());
            return Array(sizes(s.dense_shape({2}, s.height(), depth)),
                         [&](const Index& i) { return dot(matrix.line(i, -1), x[1].line(i, -2)); });
          }};
}

/// Four heads on two.
OpCase grouped_case(const Storage& s) {
  constexpr int64_t kDepth = 3;
  return {"grouped_" + s.name,
          {{{4, s.height(), kDepth}}, {{2, s.width(), kDepth}}, {{2, s.width(), kDepth}}},
          s.with_pattern([](const Tensors& x, const auto& pattern, const Pattern& /*plain*/) {
            return spmm(sddmm(x[0], x[1], pattern), x[2]);
          }),
          [=](const Arrays& x) {
            const Array mask = s.mask(), products({4, s.height(), s.width()}, [&](const Index& i) {
              return mask(i) * dot(x[0].line(i, -1), x[1].line({i[0] / 2, i[2], 0}, -1));
            });
            return Array(x[0].shape, [&](const Index& i) {
              return dot(products.line(i, -1), x[2].line(with(i, 0, i[0] / 2), -2));
            });
          }};
}

OpCase softmax_case(const Storage& s) {
  return {"softmax_" + s.name,
          {{s.dense_shape({2}, s.height(), s.width())}},
          s.with_pattern([](const Tensors& x, const auto& pattern, const Pattern& /*plain*/) {
            return to_dense(softmax(sparse(x[0], pattern)));
          }),
          [=](const Arrays& x) {
            Array result = masked(x[0], s.mask(), -kInf);
            for (auto row = result.values.begin(); row != result.values.end(); row += s.width())
              std::ranges::copy(softmax_of({row, row + s.width()}), row);
            return result;
          }};
}

/// With another pattern, the diagonal band, on the right.
OpCase algebra_case(const Storage& s) {
  const Storage band{"", s.shape, [](const Index& i) { return std::abs(i.end()[-2] - i.back()) < 3; }};
  return {"algebra_" + s.name,
          {{s.dense_shape({2}, s.height(), s.width())}, {s.shape}},
          s.with_pattern([=](const Tensors& x, const auto& pattern, const Pattern& /*plain*/) {
            const auto a = sparse(x[0], pattern), b = sparse(x[1], pattern);
            const auto c = [&] {
              if constexpr (std::is_same_v<decltype(a), const CsrTensor>)
                return sparse(x[1], band.pattern());
              else
                return sparse(x[1], BlockPattern(band.pattern(), s.block_size));
            }();
            return to_dense(transpose(2 * clone(a) * b + (-a) * c - c / 4));
          }),
          [=](const Arrays& x) {
            const Array a = masked(x[0], s.mask()), b = masked(x[1], s.mask()), c = masked(x[1], band.mask());
            return Array(sizes(s.dense_shape({2}, s.width(), s.height())), [&](const Index& turned) {
              const Index i = with(with(turned, -2, turned.back()), -1, turned.end()[-2]);
              return 2 * a(i) * b(i) - a(i) * c(i) - c(i) / 4;
            });
          }};
}

/// With empty rows and columns.
bool scattered(const Index& i) {
  const int64_t row = i.end()[-2], column = i.back();
  return row % 7 != 3 && column % 11 != 5 && (row * 31 + column * column * 17 + i[0] * 3) % 13 < 3;
}
bool causal(const Index& i) { return i.back() <= i.end()[-2]; }
bool hubs(const Index& i) { return i[0] == 2 || i[1] == 1 || i[0] == i[1]; }
bool chequered(const Index& i) { return (i[0] / 32 + i[1] / 32) % 2 == 0 && i[0] / 32 != 1; }
bool nothing(const Index& /*i*/) { return false; }

std::vector<OpCase> cases() {
  const std::vector<std::pair<Storage, int64_t>> storages{
      {{"scattered", {37, 50}, scattered}, 64},
      {{"per_head", {3, 20, 17}, scattered}, 5},
      {{"wide", {9, 12}, causal}, 300},
      {{"hubs", {70, 600}, hubs}, 3},
      {{"no_entries", {3, 4}, nothing}, 2},
      {{"no_depth", {3, 4}, causal}, 0},
      {{"full_blocks", {96, 64}, chequered, 32}, 24},
      {{"ragged_blocks", {2, 33, 47}, scattered, 16}, 80},
      {{"large_blocks", {50, 70}, causal, 48}, 16},
      {{"blocks_of_64", {130, 70}, causal, 64}, 40},
      {{"odd_blocks", {2, 11, 13}, scattered, 3}, 7},
      {{"no_blocks", {20, 4}, nothing, 16}, 2},
  };
  std::vector<OpCase> all{grouped_case({"entries", {7, 9}, causal}), grouped_case({"blocks", {7, 20}, causal, 16}),
                          softmax_case({"long_rows_of_blocks", {16, 1200}, [](const Index&) { return true; }, 16})};
  for (const auto& [storage, depth] : storages) {
    for (const ProductKernel kernel : kProductKernels) {
      if (kernel == ProductKernel::tiles && storage.block_size % 16 != 0) continue;
      if (kernel == ProductKernel::cusparse && (storage.block_size > 0 || storage.shape.size() > 2)) continue;
      all.insert(all.end(), {sddmm_case(storage, kernel, depth), spmm_case(storage, kernel, depth)});
    }
    all.insert(all.end(), {softmax_case(storage), algebra_case(storage)});
  }
  return all;
}

const bool kRegistered = register_cases("SparseCases", cases);

}  // namespace
}  // namespace lacuna::test
