#pragma once

#include "examples/llama/folder.h"

namespace llama {

using namespace lacuna;

/// A learned correction of low rank to a projection: LoRA (Hu and others, 2021). It starts as zero, and is float32
/// whatever the weight is.
struct Correction : nn::Module {
  Correction(std::int64_t in, std::int64_t out, std::int64_t rank, Device device)
      : down(add_parameter("down", nn::init::kaiming_uniform_(empty({rank, in}, device), 1))),
        up(add_parameter("up", zeros({out, rank}, device))) {}

  Tensor operator()(const Tensor& x) const { return linear(linear(x, down), up); }

  const Tensor down, up;
};

/// Those of one layer's attention, under the names that Hugging Face's files give its projections.
struct Corrections : nn::Module {
  Corrections(const Config& c, std::int64_t rank, nn::MultiheadAttention& layer)
      : q(c.width, c.heads * c.head_width, rank, layer.in_proj_weight.device()),
        k(c.width, c.kv_heads * c.head_width, rank, q.up.device()),
        v(c.width, c.kv_heads * c.head_width, rank, q.up.device()),
        out(c.heads * c.head_width, c.width, rank, q.up.device()) {
    add_module("self_attn.q_proj", q);
    add_module("self_attn.k_proj", k);
    add_module("self_attn.v_proj", v);
    add_module("self_attn.o_proj", out);
    layer.in_proj_adapter = [this](const Tensor& x) { return cat({q(x), k(x), v(x)}, -1); };
    layer.out_proj_adapter = [this](const Tensor& x) { return out(x); };
  }

  Correction q, k, v, out;
};

/// The stored weights in float32, each with the model's correction added in. The model's own copies may be rounded.
inline TensorMap with_corrections(TensorMap stored, const nn::Module& model) {
  const NoGrad no_grad;
  const TensorMap all = model.parameters();
  for (auto& [name, weight] : stored) {
    const std::string stem = "lora." + name.substr(0, name.rfind('.'));
    weight = to(weight, DType::f32);
    if (all.contains(stem + ".up"))
      weight = weight + to(matmul(all.at(stem + ".up"), all.at(stem + ".down")), weight.device());
  }
  return stored;
}

}  // namespace llama
