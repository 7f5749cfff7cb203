#include "lacuna/tensor/detail/host_memory.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>

#include "lacuna/tensor/settings.h"

namespace lacuna::detail {
namespace {

namespace fs = std::filesystem;

/// A group is held to the limit of each group above it too. "max" is no number, and so no limit.
int64_t least_limit(const fs::path& mount, fs::path group, const char* file) {
  int64_t least = INT64_MAX;
  for (;; group = group.parent_path()) {
    if (int64_t limit = 0; std::ifstream(mount / group / file) >> limit) least = std::min(least, limit);
    if (group.empty()) return least;
  }
}

int64_t control_group_limit(const fs::path& root) {
  const fs::path mount = root / "sys/fs/cgroup";
  int64_t least = INT64_MAX;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, name;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, name);) {
    const fs::path group = fs::path(name).relative_path();
    if (controllers.empty()) least = std::min(least, least_limit(mount, group, "memory.max"));
    if (controllers == "memory") least = std::min(least, least_limit(mount / "memory", group, "memory.limit_in_bytes"));
  }
  return least;
}

int64_t address_space_left(const fs::path& root) {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur > INT64_MAX) return INT64_MAX;
  int64_t pages = 0;
  std::ifstream(root / "proc/self/statm") >> pages;
  const int64_t left = std::max<int64_t>(0, static_cast<int64_t>(limit.rlim_cur) - pages * sysconf(_SC_PAGESIZE));
  // Each thread will map a stack and a heap, and cannot report a failure to.
  constexpr int64_t kForEachThread = int64_t{72} << 20;
  return std::max(left / 4, left - num_threads() * kForEachThread);
}

}  // namespace

int64_t host_memory(const fs::path& root) {
  const int64_t installed = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return std::min({installed, control_group_limit(root), address_space_left(root)});
}

}  // namespace lacuna::detail
