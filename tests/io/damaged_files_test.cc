#include <fstream>

#include "tests/fuzz/readers.h"
#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

namespace fs = std::filesystem;

/// The fuzzers' seeds, whose names begin with "good", and the inputs that they have found.
TEST(DamagedFiles, GiveAResultOrAnError) {
  if (!fs::exists("tests/data/fuzz")) GTEST_SKIP() << "run from the repository's root";
  for (const auto& [parser, calls] : readers()) {
    for (const fs::directory_entry& file : fs::directory_iterator("tests/data/fuzz/" + parser)) {
      SCOPED_TRACE(file.path());
      const bool is_good = file.path().filename().string().starts_with("good");
      EXPECT_EQ(read_every_way(parser, file.path()) < std::ssize(calls), is_good);

      const std::string bytes = printed(std::ifstream(file.path(), std::ios::binary).rdbuf());
      for (const int64_t place : randint(0, std::ssize(bytes), {20}).to_vector<int64_t>()) {
        std::string changed = bytes;
        changed[place] = randint(0, 256, {}).item<char>();
        EXPECT_NO_THROW(read_every_way(parser, file_holding(changed))) << "changed at " << place;
        EXPECT_NO_THROW(read_every_way(parser, file_holding(bytes.substr(0, place)))) << "cut at " << place;
      }
    }
  }
}

}  // namespace
}  // namespace lacuna::test
