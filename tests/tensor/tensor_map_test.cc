#include <algorithm>
#include <iterator>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using testing::ElementsAre;
using testing::Key;

TEST(TensorMaps, NoWayOfMergingDropsAParameter) {
  const nn::Linear first(1, 1, {.bias = false}), second(1, 1);
  TensorMap all = first.parameters(), more = second.parameters();
  EXPECT_REFUSED(all.merge(second.parameters()), "two different tensors", "weight", "prefix");
  EXPECT_REFUSED(all.insert(more.begin(), more.end()), "weight");
  EXPECT_REFUSED(all.insert(*more.find("weight")), "weight");
  EXPECT_REFUSED(all.insert({{"other", second.bias}, {"weight", second.weight}}), "weight");
  EXPECT_REFUSED(all.emplace("weight", second.weight), "weight");
  EXPECT_REFUSED(all.insert(TensorMap(more).extract("weight")), "weight");
  EXPECT_REFUSED(std::copy(more.rbegin(), more.rend(), std::inserter(all, all.end())), "weight");
  EXPECT_REFUSED(nn::SGD({{"w", first.weight}, {"w", second.weight}}), "named w");
  EXPECT_THAT(all, ElementsAre(Key("weight")));
  all.merge(first.parameters());
  EXPECT_TRUE(all.at("weight").is_same(first.weight));
}

TEST(TensorMaps, APrefixKeepsAllForClippingAndForAnOptimizer) {
  const nn::RMSNorm first(1), second(1);
  TensorMap all = first.parameters();
  all.merge(second.parameters(), "second.");
  EXPECT_THAT(all, ElementsAre(Key("second.weight"), Key("weight")));
  backward(3 * first.weight + 4 * second.weight);
  EXPECT_CLOSE(nn::clip_grad_norm_(all, 0.5), {5});
  nn::SGD(all, {.learning_rate = 1}).step();
  EXPECT_CLOSE(cat({first.weight, second.weight}), {0.7, 0.6});
}

TEST(TensorMaps, ConvertToAndFromAStdMap) {
  const std::map<std::string, Tensor> plain = nn::RMSNorm(2).parameters();
  nn::RMSNorm other(2);
  other.load(plain);
  EXPECT_TRUE(TensorMap(plain).at("weight").is_same(plain.at("weight")));
}

}  // namespace
}  // namespace lacuna::test
