// What every saver leaves of the file or link that was at its path.

#include <fstream>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

namespace fs = std::filesystem;

std::vector<void (*)(const fs::path&)> savers() {
  return {[](const fs::path& path) { save_safetensors(path, {{"x", ones({2})}}); },
          [](const fs::path& path) { save_npy(path, ones({2})); },
          [](const fs::path& path) { save_npz(path, {{"x", ones({2})}}); },
          [](const fs::path& path) { save_matrix_market(path, patterns::causal(2)); },
          [](const fs::path& path) { save_text(path, "x"); },
          [](const fs::path& path) { TokenWriter(path, 2).commit(); },
          [](const fs::path& path) { save_pattern(path, patterns::causal(2)); },
          [](const fs::path& path) { save_svg(path, patterns::causal(2)); }};
}

TEST(Saving, WritesThroughLinksWhoseTargetIsNotThereYet) {
  for (const auto save : savers()) {
    const fs::path folder = fresh_folder();
    fs::create_directory(folder / "disk");
    fs::create_symlink("disk/latest", folder / "link");
    fs::create_symlink("target", folder / "disk/latest");
    for (int time = 0; time < 2; ++time) {
      save(folder / "link");
      EXPECT_TRUE(fs::is_symlink(folder / "link") && fs::is_symlink(folder / "disk/latest"));
      EXPECT_GT(fs::file_size(folder / "disk/target"), 0);
    }
  }
}

TEST(Saving, KeepsALinkThatLeadsNowhere) {
  const fs::path folder = fresh_folder();
  fs::create_symlink("loop", folder / "loop");
  fs::create_symlink("unmounted/file", folder / "away");
  EXPECT_REFUSED(save_npy(folder / "loop", ones({2})), "loop");
  EXPECT_REFUSED(save_npy(folder / "away", ones({2})), "cannot write", "unmounted");
  EXPECT_TRUE(fs::is_symlink(folder / "loop") && fs::is_symlink(folder / "away"));
}

TEST(Saving, RefusesAReadOnlyFile) {
  const fs::path path = file_holding("precious");
  fs::permissions(path, fs::perms::owner_read);
  fs::create_symlink(path, path.parent_path() / "link");
  for (const auto save : savers()) {
    EXPECT_REFUSED(save(path), "given", "read-only");
    EXPECT_REFUSED(save(path.parent_path() / "link"), "read-only");
  }
  EXPECT_EQ(printed(std::ifstream(path).rdbuf()), "precious");
}

TEST(Saving, KeepsThePermissions) {
  const fs::path path = file_holding("private");
  const fs::perms own = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(path, own);
  save_npy(path, ones({2}));
  EXPECT_EQ(fs::status(path).permissions(), own);
}

}  // namespace
}  // namespace lacuna::test
