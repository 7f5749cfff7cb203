#pragma once

#include <iosfwd>
#include <string_view>

struct CUstream_st;  // NOLINT(readability-identifier-naming): CUDA's name.

namespace lacuna {

/// Where a tensor's memory is and its kernels run.
class Device {
 public:
  static Device cpu() { return {Number(), kCpu}; }
  /// An Error if there is no such GPU, or the library was built without CUDA.
  static Device cuda(int index = 0);
  /// The first GPU that can serve, else the CPU. One line on stderr says why any GPU was passed over.
  static Device best();
  /// From "cpu", "cuda", "cuda:N" or "best".
  static Device parse(std::string_view name);

  bool is_cpu() const { return gpu_ == kCpu; }
  bool is_cuda() const { return gpu_ != kCpu; }
  /// The GPU's number; 0 for the CPU.
  int index() const { return is_cuda() ? gpu_ : 0; }
  bool operator==(const Device&) const = default;

 private:
  static constexpr int kCpu = -1;
  struct Number {};  // Without it, a shape such as {2} would also fit an argument that is a Device.
  Device(Number /*tag*/, int gpu) : gpu_(gpu) {}
  int gpu_;
};

std::ostream& operator<<(std::ostream& stream, Device device);

/// 0 without a GPU, a driver or a CUDA build.
int cuda_device_count();

/// Waits for the device's work, and throws if a kernel met an index out of range.
void synchronize(Device device);
/// The cudaStream_t on which this thread's ops run, for launching your own kernels. It also makes the GPU current.
CUstream_st* cuda_stream(Device device);

}  // namespace lacuna
