#include "lacuna/tensor/device.h"

#include <charconv>
#include <iostream>

#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/gpu.h"

namespace lacuna {

using detail::require;

Device Device::cuda(int index) {
  const int count = cuda_device_count();
  if (count == 0) detail::fail("Device::cuda: ", detail::gpu::why_absent());
  require(index >= 0 && index < count, "Device::cuda: index ", index, " is out of range for ", count, " GPUs");
  return {Number(), index};
}

Device Device::best() {
  static const Device found = [] {
    Device device = cpu();
    std::string fault = detail::gpu::has_broken_driver() ? detail::gpu::why_absent() : "";
    for (int index = 0; index < cuda_device_count() && device.is_cpu(); ++index) {
      try {
        detail::gpu::start(index);
        device = cuda(index);
      } catch (const Error& error) {
        fault = error.what();
      }
    }
    if (!fault.empty()) std::cerr << detail::text("Lacuna uses ", device, ", since ", fault, ".\n");
    return device;
  }();
  return found;
}

Device Device::parse(std::string_view name) {
  if (name == "cpu") return cpu();
  if (name == "best") return best();
  if (name == "cuda") return cuda();
  if (constexpr std::string_view kPrefix = "cuda:"; name.starts_with(kPrefix)) {
    int index = 0;
    const char* last = name.data() + name.size();
    const auto [end, error] = std::from_chars(name.data() + kPrefix.size(), last, index);
    if (error == std::errc() && end == last) return cuda(index);
  }
  detail::fail("Device::parse: \"", name, "\" is not cpu, cuda, cuda:N or best");
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.is_cpu() ? stream << "cpu" : stream << "cuda:" << device.index();
}

int cuda_device_count() { return detail::gpu::device_count(); }

CUstream_st* cuda_stream(Device device) {
  require(device.is_cuda(), "cuda_stream: the device is ", device, ", not a GPU");
  CUstream_st* stream = detail::gpu::stream(device.index());
  if (detail::Capture* capture = detail::current_capture()) capture->lend_stream();
  return stream;
}

void synchronize(Device device) {
  if (device.is_cuda()) detail::gpu::synchronize(device.index());
}

}  // namespace lacuna
