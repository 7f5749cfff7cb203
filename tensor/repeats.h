#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>

#include "lacuna/tensor/tensor.h"

// For layers that keep state on the host. A checkpoint runs a layer's code twice for one step, and a CapturedStep
// repeats its kernels without running its code.

namespace lacuna {
namespace detail {
class Capture;

/// Has a graph keep something whose address it holds, and notice if a later capture uses one with another hash.
void keep_for_replays(std::shared_ptr<const void> owner, std::uint64_t hash);
/// Whether x lies in the memory of the graph that is being captured.
bool is_made_by_capture(const Tensor& x);
/// Refuses work that a replay could not repeat.
void require_no_capture(const char* what);
}  // namespace detail

/// Whether this thread is calling a checkpoint's function for the second time. That call must count nothing again.
bool is_recomputing();
/// Has `undo` called when that second call ends. At any other time it does nothing.
void after_recomputing(std::function<void()> undo);

/// Whether a CapturedStep is recording this thread's kernels. Otherwise the next three do nothing.
bool is_capturing();
/// Makes it an Error, with that complaint, to replay the step when `holds` is false. It counts only if the step has not
/// yet named this variable, here or in after_replays().
void before_replays(const void* variable, std::function<bool()> holds, const char* complaint);
/// Has each replay repeat what the step did to a variable.
void after_replays(const void* variable, std::function<void()> set_again);
/// For the numbers that a kernel is given by value: it is an Error if a later capture has others.
void mark_numbers(std::initializer_list<double> numbers);

/// While it lives, this thread's kernels run at once, and are no part of the CapturedStep. It suits work that is done
/// once.
class NoCapture {
 public:
  [[nodiscard]] NoCapture();
  NoCapture(const NoCapture&) = delete;
  NoCapture& operator=(const NoCapture&) = delete;
  ~NoCapture();

 private:
  detail::Capture* capture_;
};

}  // namespace lacuna
