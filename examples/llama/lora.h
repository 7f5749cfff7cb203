#pragma once

#include <lacuna/lacuna.h>

namespace llama {

using namespace lacuna;

/// A Linear that can be given a learned correction of low rank: LoRA (Hu and others, 2021).
class AdaptableLinear : public nn::Linear {
 public:
  AdaptableLinear(std::int64_t in, std::int64_t out) : Linear(in, out, {.bias = false}) {}

  /// The correction starts as zero. It is float32, whatever the weight is.
  void adapt(std::int64_t rank) {
    down_ =
        add_parameter("lora_A.weight", nn::init::kaiming_uniform_(empty({rank, weight.size(1)}, weight.device()), 1));
    up_ = add_parameter("lora_B.weight", zeros({weight.size(0), rank}, weight.device()));
  }

  Tensor operator()(const Tensor& x) const {
    const Tensor plain = Linear::operator()(x);
    return up_.defined() ? plain + linear(linear(x, down_), up_) : plain;
  }

 private:
  Tensor down_, up_;
};

/// The stored weights in float32, each with the model's correction added in. The model's own copies may be rounded.
inline TensorMap with_corrections(TensorMap stored, const nn::Module& model) {
  const NoGrad no_grad;
  const TensorMap all = model.parameters();
  for (auto& [name, weight] : stored) {
    const std::string stem = name.substr(0, name.rfind('.')) + ".lora_";
    weight = to(weight, DType::f32);
    if (all.contains(stem + "A.weight"))
      weight = weight + to(matmul(all.at(stem + "B.weight"), all.at(stem + "A.weight")), weight.device());
  }
  return stored;
}

}  // namespace llama
