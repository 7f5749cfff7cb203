// What each kind of optimizer checks and keeps. optimizers.cc takes their steps.

#include <span>
#include <utility>

#include "lacuna/nn/detail/optimizer_state.h"
#include "lacuna/nn/detail/state_checks.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna::nn {

using namespace detail;

namespace {

/// Gathers the state of a new optimizer, whose name its errors have.
class Builder {
 public:
  Builder(const char* optimizer, double learning_rate) : scope_(optimizer) {
    require_not_negative(learning_rate, "the learning rate");
    state_->learning_rate = learning_rate;
  }

  Builder& sgd(const ParameterGroups& groups, const SGDOptions& options) {
    require_not_negative(options.momentum, "momentum");
    require(!options.nesterov || options.momentum > 0, "nesterov needs a momentum");
    state_->rule = {.beta1 = options.momentum, .nesterov = options.nesterov};
    note("", {{"momentum", options.momentum}, {"nesterov", options.nesterov}});
    for (Entry& entry : add(groups, options.weight_decay)) {
      if (options.momentum > 0) keep(entry, "first_moment");
    }
    return *this;
  }

  Builder& adamw(const ParameterGroups& groups, const AdamWOptions& options) {
    require_not_negative(options.learning_rate, "the learning rate");
    require_not_negative(options.eps, "eps");
    require(options.beta1 >= 0 && options.beta1 < 1 && options.beta2 >= 0 && options.beta2 < 1,
            "the betas must be at least 0 and below 1, not ", options.beta1, " and ", options.beta2);
    const double rate = state_->learning_rate, ratio = options.learning_rate == rate ? 1 : options.learning_rate / rate;
    require(std::isfinite(ratio), "Muon's learning rate cannot be ", rate, ", since AdamW's is a multiple of it");
    state_->rule = {true, options.beta1, options.beta2, options.eps};
    note("", {{"beta1", options.beta1}, {"beta2", options.beta2}, {"eps", options.eps}});
    for (Entry& entry : add(groups, options.weight_decay, ratio))
      keep(entry, "first_moment"), keep(entry, "second_moment");
    return *this;
  }

  Builder& muon(const ParameterGroups& groups, const MuonOptions& options) {
    const auto [a, b, c] = options.ns_coefficients;
    require(options.momentum >= 0 && options.momentum < 1, "momentum must be at least 0 and below 1, not ",
            options.momentum);
    require(options.ns_steps >= 0 && options.ns_steps < 100, "ns_steps must be from 0 to 99, not ", options.ns_steps);
    require(std::isfinite(a + b + c), "ns_coefficients must be finite, but are ", a, ", ", b, " and ", c);
    require(options.eps > 0 && std::isfinite(options.eps), "eps must be finite and positive, but is ", options.eps);
    state_->muon = options;
    note("muon.", {{"momentum", options.momentum}, {"nesterov", options.nesterov}, {"eps", options.eps}});
    note("muon.", {{"match_rms_adamw", options.match_rms_adamw}, {"ns_steps", options.ns_steps}});
    note("muon.ns_coefficients.", {{"0", a}, {"1", b}, {"2", c}});
    for (Entry& entry : add(groups, options.weight_decay)) {
      require(entry.parameter.dim() == 2, "Muon takes only matrices, but ", entry.name.substr(entry.name.find('.') + 1),
              " has shape ", entry.parameter.shape(), "; give it to MuonAdamW's AdamW");
      entry.uses_muon = true;
      keep(entry, "momentum");
    }
    return *this;
  }

  Builder& custom(const ParameterGroups& groups, const CustomOptimizer::Rule& rule,
                  const CustomOptimizerOptions& options) {
    require(rule != nullptr, "the rule is empty");
    state_->custom_rule = rule;
    const std::span<Entry> entries = add(groups, options.weight_decay);
    for (const std::string& name : options.moments) {
      require(!name.empty() && name != "steps" && name.find('.') == std::string::npos, "a moment cannot be named \"",
              name, '"');
      for (Entry& entry : entries) {
        keep(entry, name);
        if (options.moment_shape == nullptr) continue;
        const Shape& shape = entry.moment_shapes[name] = options.moment_shape(name, entry.parameter.shape());
        for (const int64_t size : shape) require(size >= 0, "the moment ", name, " cannot have shape ", shape);
      }
    }
    return *this;
  }

  std::unique_ptr<OptimizerState> done() {
    require(!state_->entries.empty(), "there are no parameters");
    return std::move(state_);
  }

 private:
  using Entry = OptimizerState::Entry;

  static void keep(Entry& entry, const std::string& moment) {
    entry.moments.try_emplace(moment);
    entry.moment_shapes[moment] = entry.parameter.shape();
  }

  void note(const std::string& prefix, const std::map<std::string, double>& settings) {
    for (const auto& [name, value] : settings) state_->settings[text(kSettings, prefix, name)] = value;
  }

  /// Returns the new entries.
  std::span<Entry> add(const ParameterGroups& groups, double usual_decay, double rate_ratio = 1) {
    const std::size_t before = state_->entries.size();
    for (const ParameterGroup& group : groups.list) {
      const double decay = group.weight_decay.value_or(usual_decay), scale = group.learning_rate_scale * rate_ratio;
      require_not_negative(decay, "weight_decay");
      require_not_negative(group.learning_rate_scale, "learning_rate_scale");
      const std::string number = text(groups_++, ".");
      note(number, {{"weight_decay", decay}, {"learning_rate_scale", scale}});
      for (const auto& [name, parameter] : group.parameters) {
        require_float(parameter, name.c_str());
        require(parameter.is_leaf(), name, " is the result of an op, not a leaf");
        for (int dim = 0; dim < parameter.dim(); ++dim) {
          require(parameter.strides()[dim] != 0 || parameter.size(dim) <= 1, name,
                  " is expanded, so its elements overlap");
        }
        const auto [known, is_new] = group_of_.emplace(&impl(parameter), groups_);
        require(known->second == groups_, name, " is in two groups");
        if (is_new) state_->entries.push_back({number + name, parameter, scale, decay});
      }
    }
    return std::span(state_->entries).subspan(before);
  }

  const OpScope scope_;
  std::unique_ptr<OptimizerState> state_ = std::make_unique<OptimizerState>();
  std::map<const TensorImpl*, int> group_of_;
  int groups_ = 0;
};

}  // namespace

SGD::SGD(const ParameterGroups& groups, SGDOptions options)
    : Optimizer(Builder("SGD", options.learning_rate).sgd(groups, options).done()) {}

AdamW::AdamW(const ParameterGroups& groups, AdamWOptions options)
    : Optimizer(Builder("AdamW", options.learning_rate).adamw(groups, options).done()) {}

Muon::Muon(const ParameterGroups& matrices, const MuonOptions& options)
    : Optimizer(Builder("Muon", options.learning_rate).muon(matrices, options).done()) {}

MuonAdamW::MuonAdamW(const ParameterGroups& for_muon, const ParameterGroups& for_adamw, const MuonAdamWOptions& options)
    : Optimizer(Builder("MuonAdamW", options.muon.learning_rate)
                    .muon(for_muon, options.muon)
                    .adamw(for_adamw, options.adamw)
                    .done()) {}

CustomOptimizer::CustomOptimizer(const ParameterGroups& groups, const Rule& rule, const CustomOptimizerOptions& options)
    : Optimizer(Builder("CustomOptimizer", options.learning_rate).custom(groups, rule, options).done()) {}

}  // namespace lacuna::nn
