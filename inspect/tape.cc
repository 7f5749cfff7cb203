#include "lacuna/inspect/tape.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "lacuna/inspect/detail/tape_listing.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/table.h"

namespace lacuna {

using namespace detail;

namespace {

/// The call to checkpoint() or fuse() whose ops are listed as one, if the node is among them.
const SourceLocation* group_of(const Node& node) {
  if (node.checkpoint != nullptr) return node.checkpoint.get();
  return node.region != nullptr ? &node.region->location : nullptr;
}

class Lister {
 public:
  Lister(const Tensor& out, const TensorMap& names) {
    listing.out = TensorAccess::wrap(impl(out));
    if (!out.requires_grad()) return;
    listing.nodes = nodes_behind(*impl(out).slot);
    std::ranges::reverse(listing.nodes);
    for (const auto& [name, x] : names) {
      if (x.defined()) constant_names_.emplace(identity_of(x), name);
    }
    for (auto first = listing.nodes.begin(), last = first; first != listing.nodes.end(); first = last) {
      const auto is_outside = [&](const Node* node) {
        return group_of(*node) == nullptr || group_of(*node) != group_of(**first);
      };
      last = std::find_if(first + 1, listing.nodes.end(), is_outside);
      add_entry({first, last});
    }
    number_of(*impl(out).slot);
    note_value(out);
    for (const auto& [name, x] : names) {
      if (TapeTensor* listed = note_value(x)) listed->name = name;
    }
  }

  TapeListing listing;

 private:
  static std::string identity_of(const Tensor& x) { return text(x.data_ptr(), x.shape(), x.strides()); }

  void add_entry(std::span<Node* const> nodes) {
    listing.nodes_of.push_back(nodes);
    listing.entries.emplace_back();
    group_of(*nodes[0]) == nullptr ? describe_op(*nodes[0]) : describe_group(nodes);
    for (Node* node : nodes) {
      for (const Tensor& x : node->read_saved()) {
        if (!x.defined() || impl(x).storage->is_pending()) continue;
        listing.entries.back().saved_bytes += x.numel() * element_size(x.dtype());
        note_value(x);
      }
    }
  }

  void describe_op(Node& node) {
    TapeEntry& entry = listing.entries.back();
    entry = {.name = node.name, .location = node.location};
    if (node.annotation != nullptr) entry.kernel = node.annotation->kernel;
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const Tensor kept = node.values == nullptr ? Tensor() : node.values->inputs[i];
      if (node.inputs[i] == nullptr && !kept.defined()) continue;
      entry.inputs.push_back(node.inputs[i] == nullptr ? add_constant(kept) : number_of(*node.inputs[i]));
      if (kept.defined()) listing.tensors[entry.inputs.back()].value = kept;
    }
    for (GradSlot& output : node.outputs) add_output(listing.entries.size() - 1, output, node.outputs.size() > 1);
    if (node.name == "attention" || node.name == "attention_with_lse" || node.name == "evoformer_attention")
      name_by_role(node);
  }

  /// Puts q, k or v before the number of an input that has just that one role.
  void name_by_role(const Node& attention) {
    const std::span roles(attention.inputs.data(), 3);
    for (std::size_t i = 0; i < roles.size(); ++i) {
      if (roles[i] == nullptr || std::ranges::count(roles, roles[i]) > 1) continue;
      std::string& name = listing.tensors[number_of(*roles[i])].name;
      if (name.starts_with('#')) name.insert(0, 1, "qkv"[i]);
    }
  }

  /// Its outputs are added as they turn out to be used.
  void describe_group(std::span<Node* const> nodes) {
    TapeEntry& entry = listing.entries.back();
    entry = {.name = nodes[0]->checkpoint != nullptr ? "checkpoint" : "fuse", .location = *group_of(*nodes[0])};
    std::unordered_set<const GradSlot*> seen;
    for (Node* node : nodes) {
      group_entries_[node] = listing.entries.size() - 1;
      for (const auto& input : node->inputs) {
        if (input != nullptr && seen.insert(input.get()).second) entry.inputs.push_back(number_of(*input));
      }
      for (const GradSlot& output : node->outputs) seen.insert(&output);
    }
  }

  std::size_t add_output(std::size_t index, GradSlot& slot, bool is_one_of_several) {
    TapeEntry& entry = listing.entries[index];
    entry.output_shapes.push_back(slot.shape);
    entry.outputs.push_back(
        add(slot, is_one_of_several ? text("#", index, ".", entry.outputs.size()) : text("#", index)));
    listing.tensors.back().producer = index;
    if (const Node& node = *slot.producer; node.values != nullptr)
      listing.tensors.back().value = node.values->outputs[&slot - node.outputs.data()];
    return entry.outputs.back();
  }

  std::size_t add(GradSlot& slot, const std::string& name) {
    listing.tensors.push_back({name, slot.shape, slot.options.dtype, is_floating_point(slot.options.dtype)});
    listing.slots.push_back(&slot);
    return numbers_[&slot] = listing.slots.size() - 1;
  }

  std::size_t number_of(GradSlot& slot) {
    if (const auto found = numbers_.find(&slot); found != numbers_.end()) return found->second;
    if (slot.producer == nullptr) return add(slot, text("leaf", leaves_++));
    const std::size_t index = group_entries_.at(slot.producer);
    return add_output(index, slot, !listing.entries[index].outputs.empty());
  }

  std::size_t add_constant(const Tensor& value) {
    const auto [known, is_new] = constants_.emplace(identity_of(value), listing.slots.size());
    if (!is_new) return known->second;
    const auto named = constant_names_.find(known->first);
    listing.tensors.push_back({named != constant_names_.end() ? named->second : text("const", constants_.size() - 1),
                               value.shape(), value.dtype()});
    listing.slots.push_back(nullptr);
    return known->second;
  }

  TapeTensor* note_value(const Tensor& x) {
    const auto found = x.requires_grad() ? numbers_.find(impl(x).slot.get()) : numbers_.end();
    if (found == numbers_.end()) return nullptr;
    listing.tensors[found->second].value = alias(x);
    return &listing.tensors[found->second];
  }

  std::unordered_map<std::string, std::string> constant_names_;
  std::unordered_map<const Node*, std::size_t> group_entries_;
  std::unordered_map<const GradSlot*, std::size_t> numbers_;
  std::unordered_map<std::string, std::size_t> constants_;
  int leaves_ = 0;
};

/// Runs an op's rule, and returns what it passed to each input that the tape lists.
std::vector<Tensor> step_over_op(Walk& walk, const Node& node) {
  std::vector<Tensor> passed, listed;
  walk.step(&passed);
  for (std::size_t i = 0; i < passed.size(); ++i) {
    if (node.inputs[i] != nullptr) {
      listed.push_back(passed[i]);
    } else if (node.values != nullptr && node.values->inputs[i].defined()) {
      listed.emplace_back();
    }
  }
  return listed;
}

/// Likewise for all the ops of a group.
std::vector<Tensor> step_over_group(Walk& walk, const TapeListing& listing, std::size_t entry) {
  std::unordered_map<const GradSlot*, Tensor> totals;
  for (const std::size_t input : listing.entries[entry].inputs) totals[listing.slots[input]];
  for (const Node* node : std::views::reverse(listing.nodes_of[entry])) {
    std::vector<Tensor> passed;
    walk.step(&passed);
    for (std::size_t i = 0; i < passed.size(); ++i) {
      const auto total = totals.find(node->inputs[i].get());
      if (total == totals.end() || !passed[i].defined()) continue;
      const Tensor earlier = std::exchange(total->second, cloned(passed[i]));
      if (earlier.defined()) add_into(total->second, total->second, earlier);
    }
  }
  std::vector<Tensor> listed;
  for (const std::size_t input : listing.entries[entry].inputs) listed.push_back(totals[listing.slots[input]]);
  return listed;
}

/// In the tensor's own dtype, which a sum that is not yet complete may lack.
Tensor gradient_so_far(const Walk* walk, const GradSlot* slot) {
  if (walk == nullptr || slot == nullptr) return {};
  const Tensor& gradient = walk->gradient_of(slot);
  return !gradient.defined() || slot->fits(gradient) ? gradient : cloned(gradient, slot->options);
}

}  // namespace

Tape::Tape(const Tensor& out, const TensorMap& names) {
  const OpScope scope("Tape");
  require_defined(out, "out");
  listing_ = std::make_shared<const TapeListing>(std::move(Lister(out, names).listing));
}

Tape::Tape(const Tape& other) : listing_(other.listing_) {}

Tape& Tape::operator=(const Tape& other) {
  if (this == &other) return *this;
  walk_ = nullptr;
  steps_ = 0;
  listing_ = other.listing_;
  return *this;
}

Tape::~Tape() = default;

std::size_t Tape::size() const { return listing_->entries.size(); }
std::vector<TapeEntry>::const_iterator Tape::begin() const { return listing_->entries.begin(); }
std::vector<TapeEntry>::const_iterator Tape::end() const { return listing_->entries.end(); }
const std::vector<TapeTensor>& Tape::tensors() const { return listing_->tensors; }

const TapeEntry& Tape::operator[](std::size_t entry) const {
  require(entry < size(), "Tape: entry ", entry, " is out of range for ", size(), " ops");
  return listing_->entries[entry];
}

void Tape::rewind(const Tensor& seed) {
  const OpScope scope("Tape::rewind");
  const Tensor& out = listing_->out;
  walk_ = std::make_unique<Walk>(out, GradOptions{.seed = seed.defined() ? seed : ones_like(out), .retain_graph = true},
                                 Targets{Targets::Kind::all});
  steps_ = 0;
}

std::optional<TapeStep> Tape::step() {
  const OpScope scope("Tape::step");
  if (steps_ == size()) return std::nullopt;
  if (walk_ == nullptr) rewind();
  TapeStep taken{size() - 1 - steps_++};
  const Node& first = *listing_->nodes_of[taken.entry][0];
  try {
    taken.passed =
        group_of(first) == nullptr ? step_over_op(*walk_, first) : step_over_group(*walk_, *listing_, taken.entry);
  } catch (...) {
    walk_ = nullptr;  // The pass has lost a gradient, so the next step starts a new one.
    steps_ = 0;
    throw;
  }
  for (const std::size_t output : (*this)[taken.entry].outputs) taken.received.push_back(grad(output));
  return taken;
}

Tensor Tape::grad(const Tensor& x) const {
  return gradient_so_far(walk_.get(), x.defined() ? detail::impl(x).slot.get() : nullptr);
}

Tensor Tape::grad(std::size_t tensor) const {
  require(tensor < tensors().size(), "Tape: tensor ", tensor, " is out of range for ", tensors().size());
  return gradient_so_far(walk_.get(), listing_->slots[tensor]);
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
