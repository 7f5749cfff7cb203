// Every op on whole numbers is exact where float32 is not, past 2^24, and where float64 is not, past 2^53.

#include <lacuna/io/dlpack.h>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(ExactIntegers);

struct Row {
  const char* name;
  std::function<Tensor()> result;
  std::vector<int64_t> expected;
};

// clang-format off
#define ROW(call, ...) Row{#call, [&] { return Tensor(call); }, {__VA_ARGS__}}
// clang-format on

void check(const std::vector<Row>& rows) {
  for (const Row& row : rows) {
    const Tensor result = row.result();
    EXPECT_FALSE(is_floating_point(result.dtype())) << row.name;
    EXPECT_EQ(result.to_vector<int64_t>(), row.expected) << row.name;
  }
}

/// What an op in place makes of a copy.
Tensor changed(const Tensor& x, const std::function<void(const Tensor&)>& change) {
  Tensor copy = clone(x);
  change(copy);
  return copy;
}

void check_values(int64_t n, TensorOptions options) {
  SCOPED_TRACE(printed(options.dtype, " near ", n));
  const auto whole = [&](const std::vector<int64_t>& values) { return to(tensor(values), options); };
  const Tensor a = whole({n + 1, n, n + 3}), b = whole({n, n + 1, n + 3}), small = whole({1, 2, 3});
  const Tensor column = unsqueeze(a, 1), square = reshape(whole({n + 1, n + 3, n + 5, n + 7}), {2, 2});
  const Tensor index = tensor({2, 0, 2}, options.device), is_first = eq(small, 1);
  const CsrTensor sparse = to_csr(square);
  const Tensor twice = tensor({1, 1, 0}, options.device), zero = zeros_like(twice);
  check({
      ROW(a + small, n + 2, n + 2, n + 6),
      ROW(a - b, 1, -1, 0),
      ROW(a * small, n + 1, 2 * n, 3 * n + 9),
      ROW(3 * a + 2 - 1, 3 * n + 4, 3 * n + 1, 3 * n + 10),
      ROW(2 - a, 1 - n, 2 - n, -1 - n),
      ROW(abs(-a), n + 1, n, n + 3),
      ROW(sign(a - b), 1, -1, 0),
      ROW(floor(round(relu(a))), n + 1, n, n + 3),
      ROW(floor_divide(a, small), n + 1, n / 2, n / 3 + 1),
      ROW(floor_divide(a, b), 1, 0, 1),
      ROW(floor_divide(-a, 2), -n / 2 - 1, -n / 2, -n / 2 - 2),
      ROW(remainder(a, b), 1, n, 0),
      ROW(remainder(-a, 4), 3, 0, 1),
      ROW(-a % 4 + a % b, 4, n, 1),
      ROW(changed(a, [&](const Tensor& x) { x += small, x *= small, x -= 1; }), n + 1, 2 * n + 3, 3 * n + 17),
      ROW(changed(small, [&](const Tensor& x) { copy_(x, a[0]); }), n + 1, n + 1, n + 1),

      ROW(stack({eq(a, b), ne(a, b)}), 0, 0, 1, 1, 1, 0),
      ROW(stack({a < b, a <= b}), 0, 1, 0, 0, 1, 1),
      ROW(stack({a > b, a >= b}), 1, 0, 0, 1, 0, 1),
      ROW(tensor(equal(a, b)), 0),
      ROW(isfinite(a) & ~isnan(a), 1, 1, 1),
      ROW(where(is_first, a, b), n + 1, n + 1, n + 3),
      ROW(masked_fill(a, ~is_first, 0), n + 1, 0, 0),
      ROW(maximum(a, b), n + 1, n + 1, n + 3),
      ROW(minimum(a + 1, b + 1), n + 1, n + 1, n + 4),
      ROW(clamp(a, 0, kInf), n + 1, n, n + 3),

      ROW(sum(a + 1), 3 * n + 7),
      ROW(sum(square + eye(2, options), 0), 2 * n + 7, 2 * n + 11),
      ROW(cumsum(whole({n, 1, 1, 1}), 0), n, n + 1, n + 2, n + 3),
      ROW(cumsum(square, 0), n + 1, n + 3, 2 * n + 6, 2 * n + 10),
      ROW(stack({amax(a), amin(a + 1)}), n + 3, n + 1),
      ROW(stack({argmax(b[{0, 2}]), argmin(a)}), 1, 1),
      ROW(stack({all(a - b), any(a[0] - b[0])}), 0, 1),
      ROW(topk(b, 2).values, n + 3, n + 1),
      ROW(sort(a).values, n, n + 1, n + 3),
      ROW(argsort(a), 1, 0, 2),
      ROW(argsort(repeat_interleave(a, 1000, 0))[0], 1000),
      ROW(unique(cat({a, b})).values, n, n + 1, n + 3),
      ROW(unique(a).inverse, 1, 0, 2),
      ROW(nonzero(a - b), 0, 1),
      ROW(bincount(index, {.weights = a}), n, 0, 2 * n + 4),

      ROW(gather(a, 0, index), n + 3, n + 1, n + 3),
      ROW(index_select(a, 0, index), n + 3, n + 1, n + 3),
      ROW(embedding(index, column), n + 3, n + 1, n + 3),
      ROW(index_add(a, 0, index, small), n + 3, n, n + 7),
      ROW(scatter_add(small, 0, index, a), n + 1, 2, 2 * n + 7),
      ROW(scatter_add(square, 0, reshape(twice[0], {1, 1}), column[{0, 1}]), n + 1, n + 3, 2 * n + 6, n + 7),
      ROW(scatter(small, 0, index, b), n + 1, 2, n + 3),
      ROW(scatter_reduce(small, 0, index, a, Aggregation::sum), n + 1, 2, 2 * n + 7),
      ROW(scatter_reduce(a, 0, index, b, Aggregation::max), n + 1, n, n + 3),
      ROW(scatter_reduce(small, 0, index, a, Aggregation::min, {.include_self = false}), n, 2, n + 1),

      ROW(to(to(a, Device::cpu()), DType::i64), n + 1, n, n + 3),
      ROW(contiguous(transpose(square, 0, 1)), n + 1, n + 5, n + 3, n + 7),
      ROW(pad(a, {1, -1}), 0, n + 1, n),
      ROW(flip(a, 0), n + 3, n, n + 1),
      ROW(roll(a, 1, 0), n + 3, n + 1, n),
      ROW(repeat_interleave(a, index, 0), n + 1, n + 1, n + 3, n + 3),
      ROW(tril(square) - triu(square), 0, -n - 3, n + 5, 0),
      ROW(upsample_nearest2d(reshape(a[0], {1, 1, 1, 1}), 2), n + 1, n + 1, n + 1, n + 1),
      ROW(from_dlpack(to_dlpack(a)), n + 1, n, n + 3),
      ROW(arange(n + 1, n + 6, 2, options), n + 1, n + 3, n + 5),
      ROW(randint(n + 1, n + 2, {2}, options), n + 1, n + 1),

      ROW(to_dense(transpose(sparse)), n + 1, n + 5, n + 3, n + 7),
      ROW(to_dense(to_blocks(sparse, 16)), n + 1, n + 3, n + 5, n + 7),
      ROW(to_dense(sparse * 3 - sparse + to_csr(eye(2, options))), 2 * n + 3, 2 * n + 6, 2 * n + 10, 2 * n + 15),
      ROW(to_dense(sparse * eye(2, options)), n + 1, 0, 0, n + 7),
      ROW(CsrTensor::from_coo(twice, zero, a, {2, 1}).values(), n + 3, 2 * n + 1),
      ROW(cat({sum(sparse, 0), sum(sparse, 1)}), 2 * n + 6, 2 * n + 10, 2 * n + 4, 2 * n + 12),
      ROW(index_select(sparse, 1, twice[{0, 1}]).values(), n + 3, n + 7),
      ROW(subgraph(sparse, twice[{0, 1}]).values(), n + 7),
      ROW(sample_neighbors(sparse, twice[{0, 1}], 2).values(), n + 5, n + 7),
  });
  EXPECT_THAT(printed(a), testing::HasSubstr(std::to_string(n + 1)));
}

TEST_P(ExactIntegers, LargeValuesStayExact) {
  check_values(int64_t{1} << 24, {DType::i32, device()});
  for (const int bits : {24, 53, 60}) check_values(int64_t{1} << bits, {DType::i64, device()});
}

TEST_P(ExactIntegers, NumbersAndTheEndsOfTheRangeStayExact) {
  constexpr int64_t kOdd = (1 << 24) + 1;
  const Tensor x = tensor({kOdd - 1, kOdd}, device()), narrow = to(x, DType::i32);
  const Tensor ends = indices({INT64_MAX, INT64_MIN, INT64_MAX - 1}), flags = eq(x, kOdd);
  check({
      ROW(narrow + kOdd, 2 * kOdd - 1, 2 * kOdd),
      ROW(narrow < kOdd, 1, 0),
      ROW(clamp(narrow + 2, 0, kOdd), kOdd, kOdd),
      ROW(where(flags, kOdd, narrow * 0), 0, kOdd),
      ROW(pad(full({1}, kOdd, narrow.options()), {1, 0}, kOdd), kOdd, kOdd),
      ROW(changed(narrow, [](const Tensor& y) { fill_(y, kOdd); }), kOdd, kOdd),
      ROW(floor_divide(narrow, kOdd), 0, 1),
      ROW(to(to(x, DType::f64), DType::i32), kOdd - 1, kOdd),
      ROW(floor_divide(ends, 3), INT64_MAX / 3, INT64_MIN / 3 - 1, INT64_MAX / 3),
      ROW(remainder(ends, ends[0]), 0, INT64_MAX - 1, INT64_MAX - 1),
      ROW(cumsum(ends, 0), INT64_MAX, -1, INT64_MAX - 2),
      ROW(argsort(ends), 1, 2, 0),
      ROW(scatter_reduce(flags, 0, indices({1}), flags[{0, 1}], Aggregation::max, {.include_self = false}), 0, 0),
  });
}

TEST_P(ExactIntegers, BooleansAreCountedInRowsOfAnyLength) {
  for (const int64_t length : {1, 3, 8, 13, 63, 1001, 300007}) {
    const Tensor mask = rand({9, length}, device()) < 0.7;
    EXPECT_TRUE(equal(sum(mask, 1), sum(to(mask, DType::i64), 1))) << length;
  }
}

TEST_P(ExactIntegers, CountsAndPositionsPast2To24StayExact) {
  constexpr int64_t kLast = (1 << 24) + 1, kSize = kLast + 1;
  const TensorOptions bytes(DType::u8, device()), wide(DType::i64, device());
  const Tensor last = indices({kLast}), one = ones({1}, bytes), zero = indices({0});
  const Tensor spike = pad(one, {kLast, 0}), every = ones({kLast}, {DType::boolean, device()});
  const auto far = [&] { return CsrTensor::from_coo(zero, last, last, {1, kSize}); };
  check({
      ROW(sum(every), kLast),
      ROW(cumsum(every, 0)[-1], kLast),
      ROW(stack({any(spike), all(spike < 1)}), 1, 0),
      ROW(arange(kSize, wide)[-1], kLast),
      ROW(argmax(spike), kLast),
      ROW(topk(spike, 1).indices, kLast),
      ROW(nonzero(reshape(spike, {2, -1})), 1, kSize / 2 - 1),
      ROW(bincount(expand(zero, {kLast})), kLast),
      ROW(bincount(last)[-1], 1),
      ROW(one_hot(last, kSize)[0][-1], 1),
      ROW(cat({gather(spike, 0, last), index_select(spike, 0, last - 1)}), 1, 0),
      ROW(embedding(last, unsqueeze(spike, 1)), 1),
      ROW(slice(index_add(spike, 0, last, one), 0, -2, kSize), 0, 2),
      ROW(slice(scatter(spike, 0, last, one * 5), 0, -2, kSize), 0, 5),
      ROW(flip(spike, 0)[0], 1),
      ROW(roll(spike, 1, 0)[0], 1),
      ROW(triu(unsqueeze(spike + 1, 0), kLast)[0][-2], 0),
      ROW(slice(repeat_interleave(to(indices({3, 4}), bytes), indices({kLast, 1}), 0), 0, -2, kSize), 3, 4),
      ROW(to_coo(far()).columns, kLast),
      ROW(to_dense(far())[0][-1], kLast),
      ROW(to_csr(unsqueeze(spike, 0)).pattern().columns(), kLast),
  });
}

TEST_P(ExactIntegers, ASortPast2To24StaysExact) {
  constexpr int64_t kLast = (1 << 24) + 1;
  const Unique found = unique(arange(kLast, -1, -1, {DType::i32, device()}));
  check({ROW(found.values[-1], kLast), ROW(found.inverse[0], kLast), ROW(amax(found.counts), 1)});
}

TEST(WholeNumbersInPatterns, RowsWithEntriesPast2To24AreSelectedExactly) {
  constexpr int64_t kWidth = (1 << 24) + 1;
  const Pattern picked = index_select(patterns::full(1, kWidth), 0, tensor({0}));
  check({ROW(picked.row_offsets(), 0, kWidth), ROW(picked.columns()[-1], kWidth - 1)});
}

}  // namespace
}  // namespace lacuna::test
