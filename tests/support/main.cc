#include <gmock/gmock.h>
#include <lacuna/lacuna.h>

namespace {

/// Makes each test independent of those before it.
class Reset : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& /*test*/) override {
    lacuna::manual_seed(1);
    lacuna::set_deterministic(false);
    // New memory is full of NaN, so a kernel that leaves an element unwritten is caught.
    lacuna::set_memory_checks(true);
  }
};

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  testing::UnitTest::GetInstance()->listeners().Append(new Reset);
  return RUN_ALL_TESTS();
}
