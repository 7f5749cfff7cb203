#include "lacuna/engine/tape.h"

#include <algorithm>

#include "lacuna/engine/detail/tape_state.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/table.h"

namespace lacuna {

using namespace detail;

namespace {

class Lister {
 public:
  Lister(const Tensor& out, const TensorMap& names) : names_(names) {
    listing.out = TensorAccess::wrap(impl(out));
    if (!out.requires_grad()) return;
    listing.nodes = nodes_behind(*impl(out).slot);
    std::ranges::reverse(listing.nodes);
    for (Node* node : listing.nodes) add_entry(*node);
    number_of(*impl(out).slot);
    note_value(out);
    for (const auto& [name, x] : names) {
      if (TapeTensor* listed = note_value(x)) listed->name = name;
    }
  }

  TapeListing listing;

 private:
  void add_entry(Node& node) {
    TapeEntry entry{.name = node.name, .location = node.location};
    if (node.annotation != nullptr) entry.kernel = node.annotation->kernel;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const Tensor kept = node.values == nullptr ? Tensor() : node.values->inputs[i];
      if (node.inputs[i] == nullptr && !kept.defined()) continue;
      entry.inputs.push_back(node.inputs[i] == nullptr ? add_constant(kept) : number_of(*node.inputs[i]));
      if (kept.defined()) listing.tensors[entry.inputs.back()].value = kept;
    }
    for (std::size_t i = 0; i < node.outputs.size(); ++i) {
      const std::size_t index = listing.entries.size();
      entry.output_shapes.push_back(node.outputs[i].shape);
      entry.outputs.push_back(
          add(node.outputs[i], node.outputs.size() == 1 ? text("#", index) : text("#", index, ".", i)));
      listing.tensors.back().producer = index;
      if (node.values != nullptr) listing.tensors.back().value = node.values->outputs[i];
    }
    std::vector<Tensor> saved;
    node.read_saved(saved);
    for (const Tensor& x : saved) {
      if (x.defined()) entry.saved_bytes += x.numel() * element_size(x.dtype());
      note_value(x);
    }
    listing.entries.push_back(std::move(entry));
  }

  std::size_t add(GradSlot& slot, const std::string& name) {
    listing.tensors.push_back({name, slot.shape, slot.options.dtype, is_floating_point(slot.options.dtype)});
    listing.slots.push_back(&slot);
    return numbers_[&slot] = listing.slots.size() - 1;
  }

  std::size_t number_of(GradSlot& slot) {
    const auto found = numbers_.find(&slot);
    return found != numbers_.end() ? found->second : add(slot, text("leaf", leaves_++));
  }

  std::size_t add_constant(const Tensor& value) {
    const auto identity = [](const Tensor& x) { return text(x.data_ptr(), x.shape(), x.strides()); };
    const auto [known, is_new] = constants_.emplace(identity(value), listing.slots.size());
    if (!is_new) return known->second;
    const auto named = std::ranges::find_if(
        names_, [&](const auto& pair) { return pair.second.defined() && identity(pair.second) == known->first; });
    listing.tensors.push_back(
        {named != names_.end() ? named->first : text("const", constants_.size() - 1), value.shape(), value.dtype()});
    listing.slots.push_back(nullptr);
    return known->second;
  }

  TapeTensor* note_value(const Tensor& x) {
    const auto found = x.requires_grad() ? numbers_.find(impl(x).slot.get()) : numbers_.end();
    if (found == numbers_.end()) return nullptr;
    listing.tensors[found->second].value = alias(x);
    return &listing.tensors[found->second];
  }

  const TensorMap& names_;
  std::unordered_map<const GradSlot*, std::size_t> numbers_;
  std::unordered_map<std::string, std::size_t> constants_;
  int leaves_ = 0;
};

}  // namespace

Tape::Tape(const Tensor& out, const TensorMap& names) : state_(std::make_unique<TapeState>()) {
  const OpScope scope("Tape");
  require_defined(out, "out");
  state_->listing = std::make_shared<const TapeListing>(std::move(Lister(out, names).listing));
}

Tape::Tape(const Tape& other) : state_(std::make_unique<TapeState>()) { state_->listing = other.state_->listing; }

Tape& Tape::operator=(const Tape& other) {
  if (this != &other) *state_ = {other.state_->listing};
  return *this;
}

Tape::~Tape() = default;

std::size_t Tape::size() const { return state_->listing->entries.size(); }
std::vector<TapeEntry>::const_iterator Tape::begin() const { return state_->listing->entries.begin(); }
std::vector<TapeEntry>::const_iterator Tape::end() const { return state_->listing->entries.end(); }
const std::vector<TapeTensor>& Tape::tensors() const { return state_->listing->tensors; }

const TapeEntry& Tape::operator[](std::size_t entry) const {
  require(entry < size(), "Tape: entry ", entry, " is out of range for ", size(), " ops");
  return state_->listing->entries[entry];
}

void Tape::rewind(const Tensor& seed) {
  const OpScope scope("Tape::rewind");
  const Tensor& out = state_->listing->out;
  state_->walk =
      std::make_unique<Walk>(out, GradOptions{.seed = seed.defined() ? seed : ones_like(out), .retain_graph = true},
                             Targets{Targets::Kind::all});
  state_->steps = 0;
}

std::optional<TapeStep> Tape::step() {
  const OpScope scope("Tape::step");
  if (state_->steps == size()) return std::nullopt;
  if (state_->walk == nullptr) rewind();
  TapeStep taken{size() - 1 - state_->steps++};
  std::vector<Tensor> passed;
  try {
    state_->walk->step(&passed);
  } catch (...) {
    *state_ = {state_->listing};  // The pass has lost a gradient, so the next step starts a new one.
    throw;
  }

  const Node& node = *state_->listing->nodes[taken.entry];
  for (const std::size_t output : (*this)[taken.entry].outputs) taken.received.push_back(grad(output));
  for (std::size_t i = 0; i < passed.size(); ++i) {
    if (node.inputs[i] != nullptr) {
      taken.passed.push_back(passed[i]);
    } else if (node.values != nullptr && node.values->inputs[i].defined()) {
      taken.passed.emplace_back();
    }
  }
  return taken;
}

Tensor Tape::grad(const Tensor& x) const {
  return state_->walk == nullptr || !x.requires_grad() ? Tensor() : state_->walk->gradient_of(impl(x).slot.get());
}

Tensor Tape::grad(std::size_t tensor) const {
  require(tensor < tensors().size(), "Tape: tensor ", tensor, " is out of range for ", tensors().size());
  return state_->walk == nullptr ? Tensor() : state_->walk->gradient_of(state_->listing->slots[tensor]);
}

std::ostream& operator<<(std::ostream& stream, const Tape& tape) {
  std::vector<std::vector<std::string>> rows{{"#", "op", "inputs", "output", "saved bytes", "kernel", "called at"}};
  for (const TapeEntry& entry : tape) {
    std::string inputs, outputs;
    for (const std::size_t input : entry.inputs) inputs += text(inputs.empty() ? "" : ", ", tape.tensors()[input].name);
    for (const std::size_t output : entry.outputs) {
      const TapeTensor& x = tape.tensors()[output];
      outputs += text(outputs.empty() ? "" : ", ", x.name.starts_with('#') ? "" : x.name + " ", x.shape);
    }
    rows.push_back({text(rows.size() - 1), entry.name, inputs, outputs, text(entry.saved_bytes), entry.kernel,
                    text(entry.location)});
  }
  print_table(stream, rows);
  return stream;
}

}  // namespace lacuna
