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

// LLVM's OpenMP runtime keeps a little memory for each thread that has used it and ended.
// NOLINTNEXTLINE(bugprone-reserved-identifier): LeakSanitizer looks for this name.
extern "C" const char* __lsan_default_suppressions() { return "leak:libomp.so"; }

int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  testing::UnitTest::GetInstance()->listeners().Append(new Reset);
  return RUN_ALL_TESTS();
}
