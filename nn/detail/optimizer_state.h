#pragma once

#include <cmath>
#include <map>
#include <string>
#include <vector>

#include "lacuna/nn/detail/optimizer_kernels.h"
#include "lacuna/nn/optimizers.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna::detail {

struct OptimizerState {
  struct Entry {
    std::string name;  ///< With its group's number.
    Tensor parameter;
    double rate_scale;
    double weight_decay;
    bool uses_muon = false;
    std::map<std::string, Shape> moment_shapes = {};
    TensorMap moments = {};  ///< Undefined until the first step.
    Tensor progress = {};
    Tensor master = {};  ///< Of a 16-bit parameter. See Slot::master.
  };

  UpdateRule rule;
  nn::MuonOptions muon;
  nn::CustomOptimizer::Rule custom_rule;
  double learning_rate = 0;
  std::map<std::string, double> settings;  ///< The others that a run depends on, by their names in state().
  std::vector<Entry> entries;
  Tensor rate_on_device;
};

inline void require_not_negative(double value, const char* name) {
  require(value >= 0 && std::isfinite(value), name, " must be finite and not negative, but is ", value);
}

}  // namespace lacuna::detail
