#include "lacuna/nn/optimizers.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "lacuna/engine/modes.h"
#include "lacuna/nn/detail/muon.h"
#include "lacuna/nn/detail/optimizer_state.h"
#include "lacuna/nn/detail/state_checks.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/fusing.h"
#include "lacuna/ops/detail/row_gradient.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/in_place.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/where.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tensor_impl.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna {
namespace detail {

namespace {

constexpr int64_t kProgressSize = sizeof(Progress) / sizeof(double);
constexpr const char* kMaster = "master.";

/// Sorts tensors into slots by dtype. One that a kernel cannot take as it is goes by way of a copy.
class SlotLists {
 public:
  void* readable(const Tensor& x, DType dtype) {
    if (!first_.defined()) first_ = x;
    require_same_device(first_, "one parameter", x, "another");
    return kept_.emplace_back(packed(x, dtype)).data_ptr();
  }

  void* writable(const Tensor& x, DType dtype) {
    void* data = readable(x, dtype);
    written_.emplace_back(x, kept_.back());
    return data;
  }

  void write_back() const {
    for (const auto& [target, result] : written_) {
      if (!result.is_same(target)) copy(target, result);
      note_write(target);
    }
  }

  Device device() const { return first_.defined() ? first_.device() : Device::cpu(); }

  std::map<DType, std::vector<Slot>> by_dtype;

 private:
  Tensor first_;
  std::vector<Tensor> kept_;
  std::vector<std::pair<Tensor, Tensor>> written_;
};

/// The state that a step needs. The optimizer keeps what it had until commit(), since the step may run out of memory.
class StagedState {
 public:
  /// It starts as `value`, and follows its parameter to another device or dtype.
  void* ready(Tensor& state, const Shape& shape, TensorOptions options, double value = 0) {
    const Tensor usable = [&] {
      const NoCapture outside;  // Or each replay would start it again.
      if (!state.defined()) return full(shape, value, options);
      require_in_range("a moment", state, options.dtype);
      return packed(state, options);
    }();
    if (!usable.is_same(state)) changes_.emplace_back(&state, usable);
    return usable.data_ptr();
  }

  /// All of one parameter's state. The slot lacks the parameter and its gradient.
  Slot ready(OptimizerState::Entry& entry) {
    const Tensor& parameter = entry.parameter;
    const TensorOptions wide(compute_dtype(parameter.dtype()), parameter.device());
    Slot slot{.count = parameter.numel(), .rate_scale = entry.rate_scale, .weight_decay = entry.weight_decay};
    for (auto& [name, moment] : entry.moments) {
      (name == "second_moment" ? slot.second_moment : slot.first_moment) =
          ready(moment, entry.moment_shapes.at(name), wide);
    }
    if (wide.dtype != parameter.dtype()) {
      slot.master = static_cast<float*>(ready(entry.master, parameter.shape(), wide));
    } else if (entry.master.defined()) {
      changes_.emplace_back(&entry.master, Tensor());
    }
    slot.progress = static_cast<Progress*>(ready(entry.progress, {kProgressSize}, {DType::f64, wide.device}));
    return slot;
  }

  /// What the state will be after commit().
  Tensor staged(const Tensor& state) const {
    const auto change = std::ranges::find(changes_, &state, &std::pair<Tensor*, Tensor>::first);
    return change == changes_.end() ? state : change->second;
  }

  void commit() const {
    for (const auto& [state, usable] : changes_) *state = usable;
  }

 private:
  std::vector<std::pair<Tensor*, Tensor>> changes_;
};

/// Undefined if there is nothing to update. A frozen parameter rests, although it keeps its gradient.
Tensor gradient_to_use(const Tensor& parameter) {
  const Tensor grad = parameter.grad();
  return parameter.requires_grad() && grad.defined() && grad.numel() > 0 ? grad : Tensor();
}

/// The gradient, or the rows that a sparse one holds.
Tensor stored_numbers(const Tensor& grad, bool will_write) {
  RowGradient* sparse = RowGradient::of(grad);
  const TableRows rows = sparse != nullptr ? sparse->rows() : TableRows();
  if (!rows.indices.defined()) return grad;
  if (will_write) impl(grad).storage->count_write();
  return rows.values;
}

/// Undoes a custom rule's work in a step that a GPU skips, which the host cannot know of without waiting. In any other
/// step nothing is copied.
class Undo {
 public:
  Undo(const Tensor& value, const TensorMap& moments, Progress* progress) : options_(value.options()) {
    if (options_.device.is_cpu()) return;
    const auto add = [&](const Tensor& x) {
      if (x.numel() == 0) return;
      const Tensor& spare = spares_.emplace_back(empty(x.shape(), options_));
      slots_.push_back({.count = x.numel(), .grad = x.data_ptr(), .parameter = spare.data_ptr(), .progress = progress});
    };
    add(value);
    for (const auto& [name, moment] : moments) add(moment);
    copy_and_turn();
  }

  void if_skipped() {
    if (!slots_.empty()) copy_and_turn();
  }

 private:
  void copy_and_turn() {
    kernels<OptimizerKernels>(options_.device).copy_if_skipped(slots_, options_.dtype);
    for (Slot& slot : slots_) std::swap(slot.grad, slot.parameter);
  }

  TensorOptions options_;
  std::vector<Tensor> spares_;
  std::vector<Slot> slots_;
};

/// The parameter in its compute dtype and contiguous, with what its master copy adds.
Tensor exact_value(const OptimizerState::Entry& entry) {
  const Tensor &parameter = entry.parameter, &master = entry.master;
  if (!master.defined()) return packed(parameter);
  return packed(where(eq(to(master, parameter.dtype()), parameter), master, widened(parameter)));
}

void step_by_custom_rule(OptimizerState& state, const Tensor& factor) {
  const NoGrad no_grad;
  for (OptimizerState::Entry& entry : state.entries) {
    const Tensor &parameter = entry.parameter, grad = gradient_to_use(parameter);
    if (!grad.defined()) continue;
    StagedState staged;
    const Slot slot = staged.ready(entry);
    staged.ready(state.rate_on_device, {}, {DType::f64, grad.device()}, state.learning_rate);
    staged.commit();
    const Tensor value = exact_value(entry),
                 wide_grad = factor.defined() ? widened(grad) * to(factor, value.dtype()) : widened(grad),
                 rate = entry.rate_scale == 1 ? state.rate_on_device : state.rate_on_device * entry.rate_scale;
    kernels<OptimizerKernels>(grad.device()).advance({&slot, 1}, state.rule);
    Undo undo(value, entry.moments, slot.progress);
    try {
      const nn::ParameterUpdate update{value,
                                       wide_grad,
                                       entry.moments,
                                       cloned(rate, value.options()),
                                       cloned(view(entry.progress, {}, {}), value.options()),
                                       entry.weight_decay};
      fuse_if(pays_to_fuse(value), [&] {
        state.custom_rule(update);
        return std::vector<Tensor>();
      });
    } catch (...) {
      undo.if_skipped();  // A rule that reads a value is thrown the bad index.
      throw;
    }
    undo.if_skipped();
    if (entry.master.defined()) copy(entry.master, value);
    if (!value.is_same(parameter)) copy_(parameter, value);
  }
}

/// Muon's share of a step. Finding the directions takes memory, and changes nothing. Applying them takes two of SGD's
/// plain updates, whose kernels keep the master copies and know when a GPU must skip the step.
class MuonStep {
 public:
  MuonStep(OptimizerState& state, const Tensor& factor, StagedState& staged, SlotLists& lists) : factor_(factor) {
    std::map<std::tuple<DType, int64_t, int64_t>, std::vector<OptimizerState::Entry*>> alike;
    for (OptimizerState::Entry& entry : state.entries) {
      const Tensor& matrix = entry.parameter;
      if (entry.uses_muon && gradient_to_use(matrix).defined())
        alike[{matrix.dtype(), matrix.size(0), matrix.size(1)}].push_back(&entry);
    }
    for (const auto& [kind, entries] : alike) prepare(entries, state.muon, staged, lists);
    if (!empty()) one_ = ones({}, {DType::f64, lists.device()});
  }

  bool empty() const { return moves_.empty(); }

  void apply(const OptimizerKernels& family, const double* rate) const {
    for (const auto& [dtype, slots] : moves_) {
      family.advance(slots, {});
      family.update(slots, dtype, {}, rate);
    }
    for (const auto& [dtype, slots] : averages_)
      family.update(slots, dtype, {.grad_factor = elements<double>(factor_)}, elements<double>(one_));
  }

 private:
  void prepare(const std::vector<OptimizerState::Entry*>& entries, const nn::MuonOptions& options, StagedState& staged,
               SlotLists& lists) {
    const NoGrad no_grad;
    const DType dtype = entries[0]->parameter.dtype(), wide = compute_dtype(dtype);
    const double scale = muon_rate_scale(entries[0]->parameter.shape(), options);
    std::vector<Slot>& moves = moves_[dtype];
    std::vector<Tensor> grads, momenta;
    for (OptimizerState::Entry* entry : entries) {
      Slot& move = moves.emplace_back(staged.ready(*entry));
      move.parameter = lists.writable(entry->parameter, dtype);
      move.rate_scale *= scale, move.weight_decay /= scale;
      grads.push_back(packed(entry->parameter.grad(), wide));
      momenta.push_back(staged.staged(entry->moments.begin()->second));
      // With these settings, a plain update is m += (1 - momentum) (grad - m).
      averages_[wide].push_back({.count = move.count,
                                 .grad = lists.readable(grads.back(), wide),
                                 .parameter = std::exchange(move.first_moment, nullptr),
                                 .progress = move.progress,
                                 .rate_scale = options.momentum - 1,
                                 .weight_decay = -1});
    }
    auto* direction = static_cast<std::byte*>(lists.readable(muon_directions(grads, momenta, factor_, options), dtype));
    for (Slot& move : std::span(moves).last(entries.size()))
      move.grad = std::exchange(direction, direction + move.count * element_size(dtype));
  }

  std::map<DType, std::vector<Slot>> moves_, averages_;
  Tensor factor_, one_;
};

/// The factor on the gradients may be undefined.
void take_step(OptimizerState& state, const Tensor& factor) {
  const auto has_gradient = [](const OptimizerState::Entry& entry) {
    return entry.parameter.requires_grad() && entry.parameter.grad().defined();
  };
  if (std::ranges::none_of(state.entries, has_gradient)) {
    const OpScope scope("Optimizer::step");
    fail("no parameter has a gradient, so nothing would change. Usually backward() was not called, zero_grad() came ",
         "after it, a detach() or a NoGrad cuts the loss off, every parameter is frozen, or the optimizer was given ",
         "another model's parameters");
  }
  if (state.custom_rule != nullptr) return step_by_custom_rule(state, factor);
  const OpScope scope("Optimizer::step");
  UpdateRule rule = state.rule;
  rule.grad_factor = elements<double>(factor);
  SlotLists lists;
  StagedState staged;
  std::vector<std::tuple<Slot, SlotRows, DType>> tables;
  for (OptimizerState::Entry& entry : state.entries) {
    const Tensor &parameter = entry.parameter, grad = gradient_to_use(parameter);
    if (!grad.defined() || entry.uses_muon) continue;
    RowGradient* sparse = RowGradient::of(grad);
    const auto [indices, values] = sparse != nullptr ? sparse->rows() : TableRows{{}, grad};
    Slot slot = staged.ready(entry);
    slot.grad = lists.readable(values, grad.dtype());
    slot.parameter = lists.writable(parameter, grad.dtype());
    if (sparse == nullptr) {
      lists.by_dtype[grad.dtype()].push_back(slot);
    } else {
      tables.emplace_back(slot, SlotRows{elements<int64_t>(indices), values.size(0), values.size(1)}, grad.dtype());
    }
  }
  const MuonStep muon(state, factor, staged, lists);
  if (lists.by_dtype.empty() && tables.empty() && muon.empty()) return;
  const void* rate = staged.ready(state.rate_on_device, {}, {DType::f64, lists.device()}, state.learning_rate);
  staged.commit();
  const auto& family = kernels<OptimizerKernels>(lists.device());
  for (const auto& [dtype, slots] : lists.by_dtype) {
    family.advance(slots, rule);
    family.update(slots, dtype, rule, static_cast<const double*>(rate));
  }
  for (const auto& [slot, rows, dtype] : tables) {
    family.advance({&slot, 1}, rule);
    family.update_rows(slot, rows, dtype, rule, static_cast<const double*>(rate));
  }
  muon.apply(family, static_cast<const double*>(rate));
  lists.write_back();
}

/// The joint norm of the gradients, and the factor that brings it down to a limit.
struct Clipping {
  Clipping(const TensorMap& parameters, double max_norm, bool will_write) {
    require(max_norm >= 0, "max_norm must not be negative, but is ", max_norm);
    std::map<const void*, bool> seen;
    std::map<DType, int64_t> chunks;
    for (const auto& [name, parameter] : parameters) {
      require_defined(parameter, name.c_str());
      const Tensor grad = stored_numbers(gradient_to_use(parameter), will_write);
      if (!grad.defined() || std::exchange(seen[grad.data_ptr()], true)) continue;
      lists.by_dtype[kernel_dtype(grad)].push_back({grad.numel(), lists.writable(grad, kernel_dtype(grad))});
      chunks[kernel_dtype(grad)] += ceil_div(grad.numel(), kSlotChunk);
    }
    const TensorOptions options(DType::f64, lists.device());
    const auto norm_in = [&](double unit) {
      Tensor squares;
      for (const auto& [dtype, slots] : lists.by_dtype) {
        if (unit != 1 && dtype != DType::f64) continue;
        const Tensor sums = empty({chunks[dtype]}, options);
        kernels<OptimizerKernels>(options.device).sum_squares(slots, dtype, unit, sums.data<double>());
        squares = squares.defined() ? squares + sum(sums) : sum(sums);
      }
      return squares.defined() ? sqrt(squares) : zeros({}, options);
    };
    factor = fuse_if(options.device.is_cuda(), [&] {
      norm = norm_in(1);
      // Only the squares of float64 gradients can overflow, and beside those the others count for nothing.
      if (chunks.contains(DType::f64)) norm = where(eq(norm, kInfinity<double>), norm_in(0x1p-600) * 0x1p600, norm);
      // The 1e-6 is PyTorch's, and keeps a norm of 0 from dividing.
      return clamp(max_norm / (norm + 1e-6), 0, 1);
    });
  }

  SlotLists lists;
  Tensor norm, factor;
};

}  // namespace

TensorMap numbered(const std::vector<Tensor>& parameters) {
  TensorMap named;
  for (const Tensor& parameter : parameters) named.emplace(text(named.size()), parameter);
  return named;
}

}  // namespace detail

namespace nn {

using namespace detail;

Optimizer::Optimizer(std::unique_ptr<OptimizerState> state) : state_(std::move(state)) {
  require_no_capture("making an optimizer");
}

Optimizer::~Optimizer() = default;

void Optimizer::step() { take_step(*state_, {}); }

Tensor Optimizer::clipped_step(double max_norm) {
  const OpScope scope("Optimizer::clipped_step");
  TensorMap parameters;
  for (const OptimizerState::Entry& entry : state_->entries) parameters.emplace(entry.name, entry.parameter);
  const Clipping clipping(parameters, max_norm, false);
  take_step(*state_, clipping.factor);
  return clipping.norm;
}

void Optimizer::zero_grad() const {
  for (const OptimizerState::Entry& entry : state_->entries) entry.parameter.zero_grad();
}

double Optimizer::learning_rate() const { return state_->learning_rate; }

void Optimizer::set_learning_rate(double rate) {
  const OpScope scope("set_learning_rate");
  require_not_negative(rate, "the learning rate");
  require_no_capture("setting the learning rate");
  state_->learning_rate = rate;
  if (state_->rate_on_device.defined()) fill(state_->rate_on_device, rate);
}

TensorMap Optimizer::state() const {
  TensorMap all{{"learning_rate", tensor(state_->learning_rate)}};
  for (const OptimizerState::Entry& entry : state_->entries) {
    if (entry.progress.defined()) all[entry.name + ".steps"] = view(entry.progress, {}, {});
    for (const auto& [name, moment] : entry.moments) {
      if (moment.defined()) all[entry.name + "." + name] = moment;
    }
    if (entry.master.defined()) all[kMaster + entry.name] = entry.master;
  }
  if (const bool has_stepped = all.size() > 1; has_stepped) {
    for (const auto& [name, value] : state_->settings) all[name] = tensor(value);
  }
  return all;
}

void Optimizer::load(const TensorMap& state) {
  const OpScope scope("Optimizer::load");
  TensorMap unused = state;
  const auto take = [&](const std::string& name, const Shape& shape, TensorOptions options) {
    require(unused.contains(name), "the optimizer's state lacks ", name, "; it may be another kind of optimizer's");
    const Tensor value = unused.extract(name).mapped();
    require_float(value, name.c_str());
    require(value.shape() == shape, name, " must have shape ", shape, ", not ", value.shape());
    require_in_range(name, value, options.dtype);
    return cloned(value, options);
  };
  const auto rate = take("learning_rate", {}, DType::f64).item<double>();
  require_not_negative(rate, "the learning rate");
  std::vector<std::pair<Tensor*, Tensor>> staged;
  for (OptimizerState::Entry& entry : state_->entries) {
    const bool has_stepped = state.contains(entry.name + ".steps");
    const TensorOptions wide(compute_dtype(entry.parameter.dtype()), entry.parameter.device());
    Tensor progress;
    if (has_stepped) {
      const auto steps = take(entry.name + ".steps", {}, DType::f64).item<double>();
      require_not_negative(steps, "a count of steps");
      progress = full({kProgressSize}, steps, {DType::f64, wide.device});  // Each step finds the corrections anew.
    }
    staged.emplace_back(&entry.progress, progress);
    const std::string master = kMaster + entry.name;
    staged.emplace_back(&entry.master, state.contains(master)
                                           ? take(master, entry.parameter.shape(), {DType::f32, wide.device})
                                           : Tensor());
    for (auto& [name, moment] : entry.moments)
      staged.emplace_back(&moment,
                          has_stepped ? take(entry.name + "." + name, entry.moment_shapes.at(name), wide) : Tensor());
  }
  std::map<std::string, double> settings = state_->settings;
  for (auto& [name, saved] : settings) {
    if (state.contains(name)) saved = take(name, {}, DType::f64).item<double>();
  }
  if (!unused.empty())
    fail("this optimizer has no use for ", unused.begin()->first,
         "; it may be of another kind, or over other parameters");
  for (const auto& [name, own] : state_->settings) {
    // A setting that has been through a float is the same one.
    require(std::abs(settings[name] - own) <= 1e-7 * std::abs(own), "the optimizer was saved with ", name, " = ",
            settings[name], ", but this one has ", own,
            "; to change that on purpose, give load_checkpoint {.allow_other_settings = true}");
  }

  // In place where possible, since a CapturedStep holds the addresses.
  for (const auto& [own, value] : staged) {
    if (!own->defined() || (value.defined() && (own->dtype() != value.dtype() || own->device() != value.device()))) {
      *own = value;
    } else if (value.defined()) {
      copy(*own, value);
    } else {
      fill(*own, 0);
    }
  }
  set_learning_rate(rate);
}

Tensor clip_grad_norm_(const TensorMap& parameters, double max_norm) {
  const OpScope scope("clip_grad_norm_");
  const Clipping clipping(parameters, max_norm, true);
  for (const auto& [dtype, slots] : clipping.lists.by_dtype)
    kernels<OptimizerKernels>(clipping.norm.device()).scale(slots, dtype, clipping.factor.data<double>());
  clipping.lists.write_back();
  return clipping.norm;
}

}  // namespace nn
}  // namespace lacuna
