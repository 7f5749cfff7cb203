#include "lacuna/inspect/profile.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>
#include <utility>

#include "lacuna/inspect/detail/numbers.h"
#include "lacuna/tensor/detail/call_observer.h"
#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/table.h"
#include "lacuna/tensor/memory.h"

namespace lacuna {

using namespace detail;

class Profile::Timer : public CallObserver {
 public:
  Timer(Device device, ProfileOptions options) : device_(device), options_(options) {}

  void enter(std::string_view name, bool is_rule) override {
    if (inside_op_ > 0) {
      ++inside_op_;
      return;
    }
    settle();
    ProfileRow& row =
        rows.try_emplace({std::string(name), is_rule}, ProfileRow{std::string(name), is_rule}).first->second;
    ++row.calls;
    open_.push_back(&row);
    // Classes, whose names have capitals, and walks are made of ops.
    const bool holds_ops =
        !is_rule && (name == "backward" || name == "grad" || (!name.empty() && name[0] >= 'A' && name[0] <= 'Z'));
    inside_op_ = holds_ops ? 0 : 1;
    if (device_.is_cuda()) gpu::begin_range((is_rule ? row.name + " backward" : row.name).c_str());
    since_ = Clock::now();
  }

  void leave() override {
    if (open_.empty()) return;
    if (inside_op_ > 0) --inside_op_;
    if (inside_op_ > 0) return;
    settle();
    open_.pop_back();
    if (device_.is_cuda()) gpu::end_range();
    since_ = Clock::now();
  }

  std::map<std::pair<std::string, bool>, ProfileRow> rows;

 private:
  using Clock = std::chrono::steady_clock;

  /// Charges what has happened since the last time to the innermost open call.
  void settle() {
    if (device_.is_cuda() && options_.synchronize) gpu::wait(device_.index());
    const std::chrono::duration<double> taken = Clock::now() - since_;
    const MemoryStats before = std::exchange(memory_, memory_stats(device_));
    if (open_.empty()) return;
    open_.back()->seconds += taken.count();
    open_.back()->allocated_bytes += memory_.requested - before.requested;
    open_.back()->kept_bytes += memory_.allocated - before.allocated;
  }

  const Device device_;
  const ProfileOptions options_;
  std::vector<ProfileRow*> open_;
  int inside_op_ = 0;
  Clock::time_point since_;
  MemoryStats memory_;
};

Profile::Profile(Device device, ProfileOptions options) : timer_(std::make_unique<Timer>(device, options)) {
  require(call_observer() == nullptr, "Profile: this thread has one already");
  call_observer() = timer_.get();
}

Profile::~Profile() {
  if (call_observer() == timer_.get()) call_observer() = nullptr;
}

std::vector<ProfileRow> Profile::rows() const {
  std::vector<ProfileRow> all;
  all.reserve(timer_->rows.size());
  for (const auto& [key, row] : timer_->rows) all.push_back(row);
  std::ranges::stable_sort(all, std::greater(), &ProfileRow::seconds);
  return all;
}

std::ostream& operator<<(std::ostream& stream, const Profile& profile) {
  const std::vector<ProfileRow> rows = profile.rows();
  double total = 0;
  for (const ProfileRow& row : rows) total += row.seconds;
  const auto mebibytes = [](int64_t bytes) { return spelled(static_cast<double>(bytes) / (1 << 20)); };
  std::vector<std::vector<std::string>> table{{"op", "calls", "ms", "share", "allocated MiB", "kept MiB"}};
  for (const ProfileRow& row : rows) {
    table.push_back({row.name + (row.is_backward ? " backward" : ""), text(row.calls), spelled(1000 * row.seconds),
                     text(total > 0 ? std::lround(100 * row.seconds / total) : 0, "%"), mebibytes(row.allocated_bytes),
                     mebibytes(row.kept_bytes)});
  }
  print_table(stream, table);
  return stream;
}

}  // namespace lacuna
