#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <thread>

#include "lacuna/tensor/detail/host_memory.h"
#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

constexpr int64_t kMiB = 1 << 20;

int64_t memory_with(const std::map<std::string, std::string>& files) {
  const std::filesystem::path root = fresh_folder();
  for (const auto& [name, content] : files) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << content << '\n';
  }
  return detail::host_memory(root);
}

TEST(HostMemory, IsTheLeastLimitOfTheGroupsAboveTheProcess) {
  EXPECT_EQ(memory_with({{"proc/self/cgroup", "0::/slurm/job:7/step"},
                         {"sys/fs/cgroup/slurm/memory.max", "9000"},
                         {"sys/fs/cgroup/slurm/job:7/memory.max", "5000"},
                         {"sys/fs/cgroup/slurm/job:7/step/memory.max", "max"},
                         {"sys/fs/cgroup/slurm/other/memory.max", "10"}}),
            5000);
  EXPECT_EQ(memory_with({{"proc/self/cgroup", "5:cpu:/a\n4:memory:/user/job\n0::/"},
                         {"sys/fs/cgroup/memory/a/memory.limit_in_bytes", "10"},
                         {"sys/fs/cgroup/memory/user/job/memory.limit_in_bytes", "7000"}}),
            7000);
  // A container sees its own group at the top, under whatever name.
  EXPECT_EQ(memory_with({{"proc/self/cgroup", "4:memory:/docker/1234"},
                         {"sys/fs/cgroup/memory/memory.limit_in_bytes", "3000"}}),
            3000);
  EXPECT_EQ(memory_with({}), sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
}

/// Whether the function returns true in the child of a fork.
bool holds_in_a_child(const std::function<bool()>& check) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(check() ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  return status == 0;
}

class Threads : public testing::Test {
  void TearDown() override { set_num_threads(usual_); }
  int usual_ = num_threads();
};

TEST_F(Threads, FitBesideTheTensorsInALimitedAddressSpace) {
  set_num_threads(2);
  EXPECT_TRUE(holds_in_a_child([] {
    int64_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    const auto bytes = static_cast<rlim_t>(pages * sysconf(_SC_PAGESIZE) + 1000 * kMiB);
    const rlimit limit{bytes, bytes};
    return setrlimit(RLIMIT_AS, &limit) == 0 && std::abs(detail::host_memory() - 856 * kMiB) < 10 * kMiB;
  }));
}

TEST_F(Threads, AsManyAsAreAllowedMultiplyAtOnce) {
  const Tensor a = randn({1024, 64, 256}), b = randn({256, 128}), batch = expand(b, {1024, 256, 128});
  const Tensor expected = matmul(a, b);
  // The threads end with the one that started them.
  std::thread([&] {
    set_num_threads(1024);
    EXPECT_TRUE(allclose(matmul(a, batch), expected, {.rtol = 1e-4, .atol = 1e-4}));
  }).join();
}

TEST_F(Threads, AreNotWaitedForInTheChildOfAFork) {
  set_num_threads(2);
  const Tensor x = ones({300, 300});
  const auto is_right = [&] { return mean(matmul(x, x)).item<double>() == 300; };
  ASSERT_TRUE(is_right());
  EXPECT_TRUE(holds_in_a_child(is_right));
}

}  // namespace
}  // namespace lacuna::test
