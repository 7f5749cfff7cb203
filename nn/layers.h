#pragma once

#include <cstdint>
#include <functional>

#include "lacuna/nn/module.h"
#include "lacuna/ops/activations.h"
#include "lacuna/ops/index.h"

// Layers start in float32 on the CPU, with PyTorch's initial weights and layouts. Given a 16-bit input, float32 weights
// act as master copies: the layer computes in 16 bits, and their gradients stay float32.

namespace lacuna::nn {

struct LinearOptions {
  bool bias = true;
};

class Linear : public Module {
 public:
  Linear(std::int64_t in_features, std::int64_t out_features, LinearOptions options = {});
  /// Uses these very tensors, which ties them to the modules that have them already.
  explicit Linear(const Tensor& shared_weight, const Tensor& shared_bias = {});

  Tensor operator()(const TensorArg& x) const;

  const Tensor weight;  ///< [out, in]
  const Tensor bias;    ///< [out], or undefined.
};

class Embedding : public Module {
 public:
  Embedding(std::int64_t count, std::int64_t width, EmbeddingOptions options = {});

  Tensor operator()(const TensorArg& index) const;

  const Tensor weight;  ///< [count, width]

 private:
  EmbeddingOptions options_;
};

enum class NormKind { layer, rms };

/// A LayerNorm or an RMSNorm, for a model that chooses as it runs.
class Norm : public Module {
 public:
  Norm(std::int64_t width, NormKind kind, double eps, bool has_bias);

  Tensor operator()(const TensorArg& x) const;

  const Tensor weight;
  const Tensor bias;  ///< Or undefined.

 private:
  friend class MultiheadAttention;

  NormKind kind_;
  double eps_;
};

struct LayerNormOptions {
  double eps = 1e-5;
  bool bias = true;
};

class LayerNorm : public Norm {
 public:
  explicit LayerNorm(std::int64_t width, LayerNormOptions options = {})
      : Norm(width, NormKind::layer, options.eps, options.bias) {}
};

struct RMSNormOptions {
  double eps = 1e-5;
};

class RMSNorm : public Norm {
 public:
  explicit RMSNorm(std::int64_t width, RMSNormOptions options = {}) : Norm(width, NormKind::rms, options.eps, false) {}
};

struct BatchNormOptions {
  double eps = 1e-5;
  double momentum = 0.1;  ///< A batch's share in the running statistics.
};

/// Normalises each channel of x [B, channels, ...] by the batch's statistics, or after eval() by their running means.
class BatchNorm : public Module {
 public:
  explicit BatchNorm(std::int64_t channels, BatchNormOptions options = {});

  Tensor operator()(const TensorArg& x) const;

  const Tensor weight, bias;
  const Tensor running_mean, running_var;  ///< Float32 beside 16-bit weights.
  const Tensor num_batches_tracked;

 private:
  BatchNormOptions options_;
};

/// Does nothing after eval().
class Dropout : public Module {
 public:
  explicit Dropout(double p);

  Tensor operator()(const TensorArg& x) const;

 private:
  double p_;
};

struct MLPOptions {
  bool bias = true;
  std::function<Tensor(const Tensor&)> activation = gelu;
  bool gated =
      false;  ///< fc1 has the rows of a gate and then those of a value, and fc2 takes activation(gate) * value.
};

/// fc2(activation(fc1(x))). Recorded on a GPU in 16 bits, with gelu, gelu_tanh or silu, it is one op, which keeps only
/// x and fc1(x).
class MLP : public Module {
 public:
  MLP(std::int64_t in_features, std::int64_t hidden_features, std::int64_t out_features,
      const MLPOptions& options = {});

  Tensor operator()(const TensorArg& x) const;

  Linear fc1;
  Linear fc2;

 private:
  friend class TransformerBlock;

  Tensor added_to(const Tensor& residual, const TensorArg& x) const;

  std::function<Tensor(const Tensor&)> activation_;
};

struct GatedMLPOptions {
  bool bias = false;
  std::function<Tensor(const Tensor&)> activation = silu;
};

/// down_proj(activation(gate_proj(x)) * up_proj(x)), which with silu is SwiGLU. It becomes one op when MLP does.
class GatedMLP : public Module {
 public:
  GatedMLP(std::int64_t width, std::int64_t hidden_features, const GatedMLPOptions& options = {});

  Tensor operator()(const TensorArg& x) const;

  Linear gate_proj, up_proj, down_proj;

 private:
  std::function<Tensor(const Tensor&)> activation_;
};

}  // namespace lacuna::nn
