#pragma once

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <string>
#include <vector>

#include "lacuna/tensor/device.h"

namespace lacuna {

struct ProfileOptions {
  /// Waits for a GPU round each op, so that the times are its kernels'. Turn it off under Nsight Systems.
  bool synchronize = true;
};

/// The calls of one op, or of its gradient rule. The ops inside an op count as part of it; a module's row and
/// backward's hold only what is outside their ops.
struct ProfileRow {
  std::string name = {};
  bool is_backward = false;
  std::int64_t calls = 0;
  double seconds = 0;
  std::int64_t allocated_bytes = 0;  ///< On the profile's device, as memory_stats() counts them.
  std::int64_t kept_bytes = 0;       ///< Of those, less what the calls freed.
};

/// While it lives, it times the ops that its thread runs. For a GPU it also marks each as an NVTX range.
class Profile {
 public:
  [[nodiscard]] explicit Profile(Device device = Device::cpu(), ProfileOptions options = {});
  Profile(const Profile&) = delete;
  Profile& operator=(const Profile&) = delete;
  ~Profile();

  /// The slowest first.
  std::vector<ProfileRow> rows() const;

 private:
  class Timer;
  std::unique_ptr<Timer> timer_;
};

std::ostream& operator<<(std::ostream& stream, const Profile& profile);

}  // namespace lacuna
