#include "lacuna/inspect/detail/tape_view.h"

#include <algorithm>
#include <map>
#include <set>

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

/// Empty if the op reads no module's parameters. Those of several give "?".
std::string module_read_by(const Tape& tape, const TapeEntry& entry, int depth) {
  std::string found;
  for (const std::size_t input : entry.inputs) {
    const std::string module = module_of(tape.tensors()[input], depth);
    if (!module.empty()) found = found.empty() || found == module ? module : "?";
  }
  return found;
}

/// A tape does not record modules, so they are found from their parameters' dotted names, cut to `depth` parts. A call
/// runs from the first op that reads one of its parameters to the last, or to the end of a residual connection.
std::vector<Step> fold_by_module(const Tape& tape, int depth) {
  std::vector<std::string> modules;
  std::vector<std::size_t> first_reader(tape.tensors().size(), SIZE_MAX);
  for (std::size_t op = 0; op < tape.size(); ++op) {
    modules.push_back(module_read_by(tape, tape[op], depth));
    for (const std::size_t input : tape[op].inputs) first_reader[input] = std::min(first_reader[input], op);
  }
  std::vector<Step> groups;
  for (std::size_t first = 0; first < tape.size(); first = groups.back().last + 1) {
    Step& group = groups.emplace_back(Step{first, first, modules[first] == "?" ? "" : modules[first]});
    const auto is_shortcut = [&](std::size_t input) {
      return tape.tensors()[input].producer >= first && first_reader[input] <= group.last;
    };
    for (std::size_t op = first + 1; !group.module.empty() && op < tape.size(); ++op) {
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
  return reshaped(jacobian(out, leaf), {rows, columns});
}

void run(Tape& pass, Step& step) {
  for (std::size_t op = step.last + 1; op-- > step.first;) {
    const std::vector<Tensor> passed = pass.step().value_or(TapeStep()).passed;
    for (std::size_t i = 0; i < passed.size(); ++i) {
      const auto input = step.module.empty()
                             ? step.inputs.begin() + i
                             : std::ranges::find(step.inputs, pass[op].inputs[i], &TapeView::Input::tensor);
      if (input == step.inputs.end() || !passed[i].defined()) continue;
      input->passed = input->passed.defined() ? input->passed + passed[i] : alias(passed[i]);
    }
  }
  for (TapeView::Output& output : step.outputs) output.upstream = pass.grad(output.tensor);
  const TapeListing& listing = pass.impl();
  std::map<std::size_t, std::size_t> uses;
  for (TapeView::Input& input : step.inputs) {
    input.total = pass.grad(input.tensor);
    const std::size_t earlier_uses = uses[input.tensor]++;
    if (step.module.empty() && input.passed.defined() && step.inputs.size() <= TapeView::kMostLinks)
      input.local = local_jacobian(*listing.nodes_of[step.first][0], listing.slots[input.tensor], earlier_uses);
  }
}

}  // namespace

TapeView::TapeView(const Tape& whole, const TapePictureOptions& options) : tape(whole) {
  require(options.most_ops > 0, "most_ops must be positive");
  require(options.module_depth >= 0, "module_depth must not be negative, but is ", options.module_depth);
  if (tape.size() == 0) {
    notices.emplace_back("No op was recorded on the way to this tensor.");
    return;
  }
  const TapeListing& listing = tape.impl();
  const GradSlot& root = *impl(listing.out).slot;
  if (options.seed.defined() && !root.fits(options.seed))
    fail("the seed is ", Described{options.seed.shape(), options.seed.options()}, " but out is ", root.described());

  std::vector<std::size_t> last_reader(tape.tensors().size());
  for (std::size_t op = 0; op < tape.size(); ++op) {
    for (const std::size_t input : tape[op].inputs) last_reader[input] = op;
  }
  const std::vector<Step> groups = fold_by_module(tape, options.module_depth);
  for (std::size_t i = groups.size(); i-- > 0 && steps.size() < options.most_ops;)
    steps.push_back(with_tensors(tape, groups[i], last_reader, options.module_depth));
  if (steps.back().first > 0) {
    notices.push_back(
        text("The first ", steps.back().first, " of ", tape.size(), " ops are not shown; raise most_ops to see them."));
  }
  if (std::ranges::any_of(listing.nodes, [](const Node* node) { return node->values == nullptr; }))
    notices.emplace_back("Record under KeepValues to see all values and constants.");

  if (!options.gradients) return;
  if (std::ranges::any_of(listing.nodes, &Node::freed)) {
    notices.emplace_back("A backward pass has freed this tape. Draw it before that to see gradients.");
    return;
  }
  try {
    const auto unchecked = allow_anomalies();
    Tape pass = tape;
    pass.rewind(options.seed);
    for (Step& step : steps) run(pass, step);
  } catch (const Error& error) {  // A picture is most wanted when something is wrong.
    notices.push_back(text("The backward pass fails: ", error.what()));
  }
}

}  // namespace lacuna::detail
