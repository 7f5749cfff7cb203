#pragma once

#include <numbers>

#include "lacuna/tensor/call.h"

namespace lacuna::nn {

/// While it lives, this thread's new layers draw no random weights, which saves time if all will be loaded. Those
/// weights are NaN instead, so that one which is not loaded shows.
class SkipInit {
 public:
  [[nodiscard]] SkipInit();
  SkipInit(const SkipInit&) = delete;
  SkipInit& operator=(const SkipInit&) = delete;
  ~SkipInit();

 private:
  bool previous_;
};

/// Each fills a tensor in place, learnable or not, and returns it. Those that go by a weight's fans take it as
/// [out, in, ...]. Kaiming's go by the fan in, and their usual gain is that for relu.
namespace init {

Tensor uniform_(const TensorArg& x, double low = 0, double high = 1);
Tensor normal_(const TensorArg& x, double mean = 0, double deviation = 1);
Tensor constant_(const TensorArg& x, double value);
Tensor xavier_uniform_(const TensorArg& weight, double gain = 1);
Tensor xavier_normal_(const TensorArg& weight, double gain = 1);
Tensor kaiming_uniform_(const TensorArg& weight, double gain = std::numbers::sqrt2);
Tensor kaiming_normal_(const TensorArg& weight, double gain = std::numbers::sqrt2);

}  // namespace init
}  // namespace lacuna::nn
