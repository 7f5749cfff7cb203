#include "lacuna/distributed/detail/communicator.h"
#include "lacuna/tensor/detail/override.h"
#include "tests/distributed/ranks.h"

namespace lacuna::test {
namespace {

using distributed::ReduceOp;

LACUNA_DEVICE_SUITE(Collectives);

/// MPI's limit, and one that makes these tests' tensors go in parts.
constexpr std::array kPartSizes{std::numeric_limits<int>::max(), 4};

/// `definition` gives any rank's result from all the inputs. Checks the values, and the first and second derivatives
/// of the sum of the ranks' losses.
void expect_as_defined(const Tensors& inputs, Device device, const std::function<Tensor(const Tensor&)>& collective,
                       const std::function<Tensor(const Tensors&, int)>& definition) {
  const int rank = world().rank();
  Tensors all, results, upstream, directions;
  for (const Tensor& x : inputs) all.push_back(leaf(x, DType::f64));
  Tensor total = zeros({}, DType::f64), along = total;
  for (int other = 0; other < world().size(); ++other) {
    results.push_back(definition(all, other));
    upstream.push_back(randn_like(results.back()));
    total = total + sum(results.back() * results.back() * upstream.back());
  }
  const Tensors first = grad(total, all, {.create_graph = true});
  for (const Tensor& gradient : first) {
    directions.push_back(randn_like(gradient));
    along = along + sum(gradient * directions.back());
  }

  const Tensor second = grad(along, all)[rank];
  for (const int part_size : kPartSizes) {
    const detail::Override parts(world().impl()->host().part_size, part_size);
    const Tensor x = leaf(inputs[rank], {DType::f64, device}), out = collective(x);
    EXPECT_CLOSE(out, results[rank]);
    const Tensor own_first = grad(sum(out * out * to(upstream[rank], device)), {x}, {.create_graph = true})[0];
    EXPECT_CLOSE(own_first, first[rank]);
    EXPECT_CLOSE(grad(sum(own_first * to(directions[rank], device)), {x})[0], second);
  }
}

TEST_P(Collectives, AllReduce) {
  for (const Shape& shape : {Shape(), Shape(3, 5), Shape(2, 0)}) {
    expect_as_defined(
        one_for_each_rank(shape), device(), [](const Tensor& x) { return all_reduce(x, world()); },
        [](const Tensors& all, int) { return sum(stack(all), 0); });
  }
  expect_as_defined(
      one_for_each_rank({3, 5}), device(),
      [](const Tensor& x) { return all_reduce(transpose(x, 0, 1), world(), ReduceOp::mean); },
      [](const Tensors& all, int) { return transpose(mean(stack(all), 0), 0, 1); });

  const Tensors all = one_for_each_rank(7);
  const Tensor x = leaf(all[world().rank()], {DType::f64, device()});
  EXPECT_CLOSE(all_reduce(x, world(), ReduceOp::max), amax(stack(all), 0));
  EXPECT_CLOSE(all_reduce(x, world(), ReduceOp::min), amin(stack(all), 0));
  EXPECT_REFUSED(backward(sum(all_reduce(x, world(), ReduceOp::max))), "no gradient rule");
}

TEST_P(Collectives, AllGatherOfUnevenAndEmptyParts) {
  for (const int64_t growth : {0, 2}) {
    Tensors inputs;
    for (int rank = 0; rank < world().size(); ++rank)
      inputs.push_back(randn({2, growth == 0 ? 3 : growth * rank, 3}, DType::f64));
    expect_as_defined(
        inputs, device(), [](const Tensor& x) { return all_gather(x, world(), -2); },
        [](const Tensors& all, int) { return cat(all, 1); });
  }
}

TEST_P(Collectives, ReduceScatter) {
  for (const int64_t length : {12, 7, 1}) {
    const auto begin = [&](int64_t rank) {
      return rank * (length / world().size()) + std::min(rank, length % world().size());
    };
    expect_as_defined(
        one_for_each_rank({3, length}), device(), [](const Tensor& x) { return reduce_scatter(x, world(), 1); },
        [&](const Tensors& all, int rank) { return slice(sum(stack(all), 0), 1, begin(rank), begin(rank + 1)); });
  }
}

TEST_P(Collectives, Broadcast) {
  for (const int root : {0, world().size() - 1}) {
    expect_as_defined(
        one_for_each_rank({4, 3}), device(), [&](const Tensor& x) { return broadcast(x, world(), root); },
        [&](const Tensors& all, int) { return all[root]; });
  }
}

TEST_P(Collectives, UnevenAllToAll) {
  const auto pieces = [](const Tensor& x, int from) {
    Tensors result;
    for (int to = 0; to < world().size(); ++to) result.push_back(slice(x, 1, to, to + (2 * from + to + 1) % 3));
    return result;
  };
  expect_as_defined(
      one_for_each_rank({5, world().size() + 2}), device(),
      [&](const Tensor& x) { return cat(all_to_all(pieces(x, world().rank()), world(), 1), 1); },
      [&](const Tensors& all, int rank) {
        Tensors received;
        for (int from = 0; from < world().size(); ++from) received.push_back(pieces(all[from], from)[rank]);
        return cat(received, 1);
      });
}

TEST_P(Collectives, TakeEveryDType) {
  const int64_t ranks = world().size();
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16, DType::i64, DType::i32, DType::u8}) {
    const Tensor own = full({ranks}, world().rank() + 1, {dtype, device()});
    const Tensor total = all_reduce(own, world()), first = slice(own, 0, 0, 1);
    EXPECT_EQ(total.dtype(), sum(own).dtype());
    EXPECT_EQ(total.to_vector<int64_t>(), std::vector(ranks, ranks * (ranks + 1) / 2));
    EXPECT_EQ(reduce_scatter(own, world()).item<int64_t>(), ranks * (ranks + 1) / 2);
    EXPECT_EQ(all_gather(first, world()).to_vector<int64_t>(), arange(1, ranks + 1).to_vector<int64_t>());
  }
  const Tensor is_last = tensor(world().rank() == ranks - 1, device());
  EXPECT_TRUE(all_reduce(is_last, world(), ReduceOp::max).item<bool>());
  // The sum on the way to this mean is too large for float16.
  EXPECT_EQ(all_reduce(full({}, 60000, {DType::f16, device()}), world(), ReduceOp::mean).item<double>(), 60000);
}

TEST_P(Collectives, AddWholeNumbersAsSumDoes) {
  const int64_t ranks = world().size(), length = 67;  // Both vector code and its remainder.
  for (const auto& [dtype, value] : {std::pair(DType::u8, 200), {DType::i32, INT32_MAX}, {DType::boolean, 1}}) {
    const Tensor x = full({length}, value, {dtype, device()});
    EXPECT_EQ(all_reduce(x, world()).to_vector<int64_t>(), std::vector(length, ranks * value));
    EXPECT_EQ(reduce_scatter(x, world()).to_vector<int64_t>(),
              std::vector(world().share(length).size(), ranks * value));
  }
  const Tensor odd = tensor((int64_t{1} << 53) + 1, device());
  EXPECT_EQ(all_reduce(odd, world()).item<int64_t>(), ranks * odd.item<int64_t>());
  const Tensor bytes = full({length}, world().rank() == 0 ? 200 : 100, {DType::u8, device()});
  EXPECT_EQ(all_reduce(bytes, world(), ReduceOp::max).to_vector<int>(), std::vector(length, 200));
  EXPECT_EQ(all_reduce(bytes, world(), ReduceOp::min).to_vector<int>(), std::vector(length, ranks == 1 ? 200 : 100));
}

TEST_P(Collectives, LetNaNWinWhicheverRankHasIt) {
  constexpr int kLength = 67;
  Tensors all;
  for (int rank = 0; rank < world().size(); ++rank) {
    std::vector<double> values(kLength, rank);
    for (int at = rank; at < kLength; at += 7) values[at] = kNaN;
    if (rank == 0) values[5] = kInf, values[6] = -kInf;
    all.push_back(tensor(values));
  }
  for (const DType dtype : kFloats) {
    const Tensor x = to(all[world().rank()], {dtype, device()});
    EXPECT_CLOSE(all_reduce(x, world(), ReduceOp::max), amax(stack(all), 0));
    EXPECT_CLOSE(all_reduce(x, world(), ReduceOp::min), amin(stack(all), 0));
  }
}

TEST(Buckets, GoInParts) {
  const detail::Override parts(world().impl()->host().part_size, 4);
  nn::Linear layer(11, 1, {.bias = false});
  const Tensors all = one_for_each_rank({1, 11});
  distributed::DataParallel parallel(layer, world());
  parallel.backward(sum(layer(to(all[world().rank()], DType::f32))));
  EXPECT_CLOSE(layer.weight.grad(), mean(stack(all), 0));
}

TEST(BadCollectives, ThatDoNotFitOnOneRankLeaveTheWorldUsable) {
  const Tensor x = ones({1 << 20});
  const int64_t limit = memory_limit();
  const int last = world().size() - 1;
  const std::string complaint = printed("rank ", last, " failed");
  if (world().rank() == last) set_memory_limit(memory_stats().allocated + (1 << 16));
  EXPECT_REFUSED(all_reduce(x, world()), complaint);
  EXPECT_REFUSED(all_gather(x, world()), complaint);
  EXPECT_REFUSED(reduce_scatter(x, world()), complaint);
  EXPECT_REFUSED(broadcast(x, world()), complaint);
  set_memory_limit(limit);
  EXPECT_EQ(all_reduce(tensor(1), world()).item<int>(), world().size());
}

TEST(BadCollectives, AreRefused) {
  const Tensor x = ones({2, 3});
  EXPECT_REFUSED(all_reduce(Tensor(), world()), "all_reduce", "x");
  EXPECT_REFUSED(all_reduce(arange(3), world(), ReduceOp::mean), "i64");
  EXPECT_REFUSED(all_gather(x, world(), 2), "all_gather", "[2, 3]");
  EXPECT_REFUSED(broadcast(x, world(), world().size()), "root must be a rank");
  EXPECT_REFUSED(all_to_all({}, world()), "0 pieces");
  EXPECT_REFUSED(world().share(-1), "negative");

  Tensor late;
  {
    const distributed::World inner;
    late = all_reduce(leaf(x, DType::f32), inner);
  }
  EXPECT_REFUSED(backward(sum(late)), "the World has been destroyed");
}

TEST(BadCollectives, RanksThatDisagreeAreBothNamed) {
  if (world().size() == 1) GTEST_SKIP() << "one rank";
  const bool is_last = world().rank() == world().size() - 1;
  const std::string last = printed("rank ", world().size() - 1, " is at ");
  const Tensor x = leaf(ones({2, 3}), DType::f32), other = is_last ? ones({3, 2}) : x;
  EXPECT_REFUSED(all_reduce(other, world()), "rank 0 is at all_reduce for the sum of [2, 3] f32",
                 last + "all_reduce for the sum of [3, 2] f32", "collectives_test.cc");
  EXPECT_REFUSED(all_gather(other, world()), "[*, 3]", "[*, 2]");
  EXPECT_REFUSED(broadcast(is_last ? to(x, DType::f64) : x, world()), "f32", "f64");
  EXPECT_REFUSED(is_last ? broadcast(x, world()) : all_reduce(x, world()), "rank 0 is at all_reduce",
                 last + "broadcast");

  const Tensor first = all_reduce(x, world()), second = all_reduce(x, world());
  EXPECT_REFUSED(backward(sum(is_last ? first : second)), last + "all_reduce backward");
  {
    const distributed::World inner;
    if (!is_last) {
      EXPECT_REFUSED(inner.barrier(), "rank 0 is at barrier", last + "the end of its World");
    }
  }
  EXPECT_EQ(all_reduce(tensor(1), world()).item<int>(), world().size());
}

}  // namespace
}  // namespace lacuna::test
