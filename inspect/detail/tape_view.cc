#include "lacuna/inspect/detail/tape_view.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "lacuna/inspect/detail/backward_pass.h"
#include "lacuna/inspect/detail/numbers.h"
#include "lacuna/inspect/jacobian.h"
#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

using Step = TapeView::Step;

/// The module at that depth whose parameter this is; empty if there is none.
std::string module_of(const TapeTensor& tensor, int depth) {
  if (tensor.producer) return "";
  const std::string& name = tensor.name;
  std::size_t end = 0;
  for (std::size_t begin = 0, dot = 0; depth >= 0 && (dot = name.find('.', begin)) != name.npos; begin = dot + 1) {
    const bool is_index = begin > 0 && name.find_first_not_of("0123456789", begin) == dot;  // As in "blocks.3".
    if (is_index || --depth >= 0) end = dot;
  }
  return name.substr(0, end);
}

/// Empty if the op reads no module's parameters. Those of several, and those of `outer` itself, give "?".
std::string module_read_by(const Tape& tape, const TapeEntry& entry, int depth, const std::string& outer) {
  std::string found;
  for (const std::size_t input : entry.inputs) {
    const std::string module = module_of(tape.tensors()[input], depth);
    if (!module.empty()) found = found.empty() || found == module ? module : "?";
  }
  return !found.empty() && found == outer ? "?" : found;
}

/// A tape does not record modules, so they are found from their parameters' dotted names, cut to `depth` parts. A call
/// runs from the first op that reads one of its parameters to the last, or to the end of a residual connection.
std::vector<Step> fold_by_module(const Tape& tape, const Step& whole, int depth) {
  std::map<std::size_t, std::string> modules;
  std::map<std::size_t, std::size_t> first_reader;
  for (std::size_t op = whole.first; op <= whole.last; ++op) {
    modules[op] = module_read_by(tape, tape[op], depth, whole.module);
    for (const std::size_t input : tape[op].inputs) first_reader.try_emplace(input, op);
  }
  std::vector<Step> groups;
  for (std::size_t first = whole.first; first <= whole.last; first = groups.back().last + 1) {
    Step& group = groups.emplace_back(Step{first, first, modules[first] == "?" ? "" : modules[first]});
    const auto is_shortcut = [&](std::size_t input) {
      return tape.tensors()[input].producer >= first && first_reader[input] <= group.last;
    };
    for (std::size_t op = first + 1; !group.module.empty() && op <= whole.last; ++op) {
      if (!modules[op].empty() && modules[op] != group.module) break;
      if (!modules[op].empty() || std::ranges::any_of(tape[op].inputs, is_shortcut)) group.last = op;
    }
  }
  return groups;
}

/// A module shows only the tensors that cross its border, each once. An op shows all its own.
Step with_tensors(const Tape& tape, Step step, const std::vector<std::size_t>& last_reader, int depth) {
  const bool is_op = step.module.empty();
  std::set<std::size_t> seen;
  for (std::size_t op = step.first; op <= step.last; ++op) {
    for (const std::size_t input : tape[op].inputs) {
      if (is_op || seen.insert(input).second)
        step.inputs.push_back({input, !is_op && module_of(tape.tensors()[input], depth) == step.module});
    }
    for (const std::size_t output : tape[op].outputs) {
      seen.insert(output);
      if (op == step.last || last_reader[output] > step.last) step.outputs.push_back({output});
    }
  }
  return step;
}

/// Gives the rule to a node of its own, which has no history to walk and no hooks to run.
Tensor local_jacobian(Node& node, const GradSlot* input, std::size_t earlier_uses) {
  constexpr int64_t kMostElements = 9;
  const GradSlot& output = node.outputs[0];
  const int64_t rows = output.shape.numel(), columns = input->shape.numel();
  if (node.outputs.size() > 1 || node.checkpoint != nullptr || rows * columns == 0 ||
      std::max(rows, columns) > kMostElements)
    return {};
  const GradMode recording(true);
  const Tensor leaf = zeros(input->shape, input->options).requires_grad(true);
  std::vector<Tensor> inputs;
  std::size_t uses = 0;
  for (const auto& slot : node.inputs)
    inputs.push_back(slot.get() == input && uses++ == earlier_uses ? leaf : Tensor());
  const Tensor out = record(node.name, zeros(output.shape, output.options), inputs, node.read_saved(), node.rule);
  try {
    return reshaped(jacobian(out, leaf), {rows, columns});
  } catch (const Error&) {
    return {};  // The rule refuses a gradient other than the one that it was given.
  }
}

double sum_of_norms(const std::vector<Tensor>& gradients) {
  double total = 0;
  for (const Tensor& gradient : gradients) total += norm_of(gradient);
  return total;
}

}  // namespace

TapeView::TapeView(const Tape& whole, const TapePictureOptions& options)
    : tape(whole),
      depth_(options.module_depth),
      shared_(std::make_shared<Shared>(Shared{options.most_ops, std::vector<std::size_t>(tape.tensors().size()),
                                              std::vector<Trouble>(tape.tensors().size()),
                                              std::vector<Gradients>(tape.size())})) {
  require(options.most_ops > 0, "most_ops must be positive");
  require(options.module_depth >= 0, "module_depth must not be negative, but is ", options.module_depth);
  find_cuts();
  if (tape.size() == 0) {
    notices.emplace_back("No op was recorded on the way to this tensor.");
    return;
  }
  const TapeListing& listing = tape.impl();
  const GradSlot& root = *impl(listing.out).slot;
  if (options.seed.defined() && !root.fits(options.seed))
    fail("the seed is ", Described{options.seed.shape(), options.seed.options()}, " but out is ", root.described());

  for (std::size_t op = 0; op < tape.size(); ++op) {
    for (const std::size_t input : tape[op].inputs) shared_->last_readers[input] = op;
  }
  fold(0, tape.size() - 1, "");
  if (std::ranges::any_of(listing.nodes, [](const Node* node) { return node->values == nullptr; }))
    notices.emplace_back("Record under KeepValues to see all values and constants.");

  if (options.gradients && std::ranges::any_of(listing.nodes, &Node::freed)) {
    notices.emplace_back("A backward pass has freed this tape. Draw it before that to see gradients.");
  } else if (options.gradients) {
    try {
      run_backward(options.seed);
    } catch (const Error& error) {  // A picture is most wanted when something is wrong.
      notices.push_back(text("The backward pass fails: ", error.what()));
    }
  }
  for (Step& step : steps) fill_in(step);
}

TapeView::TapeView(const TapeView& outer, const Step& module)
    : tape(outer.tape), depth_(outer.depth_ + 1), shared_(outer.shared_) {
  fold(module.first, module.last, module.module);
  for (Step& step : steps) fill_in(step);
}

void TapeView::fold(std::size_t first, std::size_t last, const std::string& outer) {
  const std::vector<Step> groups = fold_by_module(tape, {first, last, outer}, depth_);
  for (std::size_t i = groups.size(); i-- > 0 && steps.size() < shared_->most_ops;)
    steps.push_back(with_tensors(tape, groups[i], shared_->last_readers, depth_));
  if (steps.back().first > first) {
    notices.push_back(text("The first ", steps.back().first - first, " of ", last + 1 - first,
                           " ops are not shown; raise most_ops to see them."));
  }
}

void TapeView::find_cuts() {
  const std::string cuts = cuts_before(tape.impl().out, 0);
  if (cuts.empty()) return;
  notices.push_back(text("Some gradients stop, since ", cuts, "."));
  for (std::size_t i = 0; i < tape.tensors().size(); ++i) {
    const TapeTensor& x = tape.tensors()[i];
    if (!x.requires_grad && x.value.defined() && impl(x.value).is_detached) shared_->troubles[i] = Trouble::cut;
  }
}

void TapeView::run_backward(const Tensor& seed) {
  const auto unchecked = allow_anomalies();
  Tape pass = tape;
  pass.rewind(seed);
  for (std::size_t op = tape.size(); op-- > steps.back().first;) {
    const TapeStep step = pass.step().value_or(TapeStep());
    Gradients& gradients = shared_->gradients[op] = {step.received, step.passed};
    for (const std::size_t input : tape[op].inputs) gradients.totals.push_back(pass.grad(input));
  }
  for (std::size_t i = 0; i < tape.tensors().size(); ++i) {
    const TapeTensor& x = tape.tensors()[i];
    if (!x.requires_grad || x.shape.numel() == 0) continue;
    const double norm = norm_of(pass.grad(i));
    shared_->troubles[i] = norm == 0 ? Trouble::zero : std::isfinite(norm) ? Trouble::none : Trouble::not_finite;
  }
}

Trouble TapeView::trouble_in(std::size_t op) const {
  const Gradients& gradients = shared_->gradients[op];
  const double received = sum_of_norms(gradients.received), passed = sum_of_norms(gradients.passed);
  if (std::isfinite(received) && !std::isfinite(passed)) return Trouble::not_finite;
  if (std::ranges::any_of(tape[op].inputs, [&](std::size_t input) { return trouble_of(input) == Trouble::cut; }))
    return Trouble::cut;
  return received != 0 && passed == 0 ? Trouble::zero : Trouble::none;
}

void TapeView::fill_in(Step& step) const {
  const auto unchecked = allow_anomalies();
  for (std::size_t op = step.last + 1; op-- > step.first;) {
    const auto& [received, passed, totals] = shared_->gradients[op];
    step.trouble = std::max(step.trouble, trouble_in(op));
    for (std::size_t i = 0; i < received.size(); ++i) {
      const auto output = std::ranges::find(step.outputs, tape[op].outputs[i], &Output::tensor);
      if (output != step.outputs.end()) output->upstream = received[i];
    }
    for (std::size_t i = 0; i < totals.size(); ++i) {
      const auto input = step.module.empty() ? step.inputs.begin() + i
                                             : std::ranges::find(step.inputs, tape[op].inputs[i], &Input::tensor);
      if (input == step.inputs.end()) continue;
      input->total = totals[i];
      if (passed[i].defined()) input->passed = input->passed.defined() ? input->passed + passed[i] : alias(passed[i]);
    }
  }
  if (!step.module.empty() || step.inputs.size() > kMostLinks) return;
  std::map<std::size_t, std::size_t> uses;
  for (Input& input : step.inputs) {
    const std::size_t earlier_uses = uses[input.tensor]++;
    if (input.passed.defined())
      input.local = local_jacobian(node_of(step.first), tape.impl().slots[input.tensor], earlier_uses);
  }
}

}  // namespace lacuna::detail
