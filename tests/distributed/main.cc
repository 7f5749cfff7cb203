#include "tests/distributed/ranks.h"

namespace lacuna::test {
namespace {

const distributed::World* the_world = nullptr;

class Reset : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& /*test*/) override {
    manual_seed(1);
    set_memory_checks(true);
  }
};

}  // namespace

const distributed::World& world() { return *the_world; }

Tensors one_for_each_rank(const Shape& shape) {
  Tensors tensors(world().size());
  for (Tensor& x : tensors) x = randn(shape, DType::f64);
  return tensors;
}

}  // namespace lacuna::test

int main(int argc, char** argv) {
  const lacuna::distributed::World world;
  lacuna::test::the_world = &world;
  if (world.rank() > 0) GTEST_FLAG_SET(brief, true);
  testing::InitGoogleMock(&argc, argv);
  testing::UnitTest::GetInstance()->listeners().Append(new lacuna::test::Reset);
  const int status = RUN_ALL_TESTS();
  lacuna::test::the_world = nullptr;
  return status;
}
