#include "lacuna/inspect/detail/boxes.h"

#include <algorithm>
#include <array>
#include <map>

#include "lacuna/inspect/detail/markup.h"
#include "lacuna/inspect/detail/numbers.h"
#include "lacuna/ops/detail/number_annotation.h"

namespace lacuna::detail {
namespace {

constexpr std::size_t kLongestName = 40;

/// A small tensor in full, and a larger one by its norm.
Lines labelled(const std::string& label, const Tensor& x) {
  if (!x.defined()) return {};
  if (!is_small(x)) return {label + "norm " + spelled(norm_of(x))};
  Lines lines = grid_of(x);
  for (std::size_t i = 0; i < lines.size(); ++i) lines[i].insert(0, i == 0 ? label : std::string(label.size(), ' '));
  return lines;
}

class BoxMaker {
 public:
  explicit BoxMaker(const TapeView& view) : view_(view) {
    for (std::size_t step = view.steps.size(); step > 0; --step) add_step(view.steps[step - 1], step);
    for (Box& box : boxes) std::ranges::reverse(box.gradients);
  }

  std::vector<Box> boxes;

 private:
  std::size_t add(Box box) {
    boxes.push_back(std::move(box));
    return boxes.size() - 1;
  }

  std::size_t box_of(std::size_t number, std::vector<std::size_t> inputs = {}) {
    if (const auto found = box_of_tensor_.find(number); found != box_of_tensor_.end()) return found->second;
    const TapeTensor& tensor = view_.tape.tensors()[number];
    const Box::Kind kind = !tensor.requires_grad ? Box::Kind::constant
                           : tensor.producer     ? Box::Kind::result
                                                 : Box::Kind::learnable;
    Box box{kind, title_of(tensor), labelled("value ", tensor.value), {}, std::move(inputs)};
    box.trouble = view_.trouble_of(number);
    if (box.trouble == Trouble::cut) box.lines.emplace_back("cut off by detach()");
    if (box.trouble == Trouble::zero) box.lines.emplace_back("gets no gradient");
    return box_of_tensor_[number] = add(std::move(box));
  }

  /// Steps come last first, so the first gradient that a box gets is its whole one.
  void show_gradient(std::size_t box, std::size_t step, const Tensor& gradient) {
    std::vector<Box::Gradient>& gradients = boxes[box].gradients;
    if (gradient.defined() && (gradients.empty() || gradients.back().step != step))
      gradients.push_back({step, labelled("grad  ", gradient)});
  }

  void add_step(const TapeView::Step& step, std::size_t number) {
    Box box{.kind = step.module.empty() ? Box::Kind::op : Box::Kind::module,
            .title = title_of(view_, step),
            .step = number,
            .tooltip = text(view_.tape[step.first].location),
            .trouble = step.trouble};
    std::vector<const TapeView::Input*> parameters;
    std::size_t left_out = step.outputs.size() - std::min(step.outputs.size(), TapeView::kMostLinks);
    for (const TapeView::Input& input : step.inputs) {
      if ((input.is_parameter ? parameters.size() : box.inputs.size()) == TapeView::kMostLinks) {
        ++left_out;
      } else if (input.is_parameter) {
        parameters.push_back(&input);
      } else {
        box.inputs.push_back(add_input(step, input, number));
      }
    }
    const auto* plain = dynamic_cast<const NumberAnnotation*>(view_.node_of(step.first).annotation.get());
    if (plain != nullptr && step.module.empty() && view_.node_of(step.first).checkpoint == nullptr)
      box.inputs.insert(plain->comes_first ? box.inputs.begin() : box.inputs.end(),
                        add({Box::Kind::constant, spelled(plain->number)}));
    list_parameters(box, step.module, parameters);
    if (left_out > 0) box.lines.push_back(text(left_out, " more tensors are not shown"));
    constexpr std::array kTroubles{"", "only zeros go back", "a way back is cut", "NaN or infinity arises"};
    if (step.trouble != Trouble::none) box.lines.emplace_back(kTroubles[static_cast<std::size_t>(step.trouble)]);

    const std::size_t op = add(std::move(box));
    for (std::size_t i = 0; i < std::min(step.outputs.size(), TapeView::kMostLinks); ++i) {
      const std::size_t output = box_of(step.outputs[i].tensor, {op});
      if (number == 1) show_gradient(output, 0, step.outputs[i].upstream);
    }
  }

  std::size_t add_input(const TapeView::Step& step, const TapeView::Input& input, std::size_t number) {
    const std::size_t source = box_of(input.tensor);
    show_gradient(source, number, input.total);
    if (!input.local.defined() || input.local.numel() != 1) return source;
    const auto digits = [](const Tensor& x) { return spelled(x.item<double>()); };
    const std::string product =
        digits(step.outputs[0].upstream) + " × " + digits(input.local) + " = " + digits(input.passed);
    return add({.kind = Box::Kind::product, .gradients = {{number, {product}}}, .inputs = {source}, .step = number});
  }

  /// Each line has a name, a shape and, once the module's step has run, the norm of a gradient.
  void list_parameters(Box& box, const std::string& module,
                       const std::vector<const TapeView::Input*>& parameters) const {
    Lines norms;
    std::size_t widest = 0;
    for (const TapeView::Input* parameter : parameters) {
      TapeTensor tensor = view_.tape.tensors()[parameter->tensor];
      tensor.name.erase(0, module.size() + 1);
      widest = std::max(widest, letter_count(box.lines.emplace_back(title_of(tensor))));
      norms.push_back(parameter->passed.defined() ? "  grad norm " + spelled(norm_of(parameter->passed), 3) : "");
    }
    for (std::string& line : box.lines) line.append(widest - letter_count(line), ' ');
    if (!norms.empty()) box.gradients = {{box.step, norms}};
  }

  const TapeView& view_;
  std::map<std::size_t, std::size_t> box_of_tensor_;
};

}  // namespace

std::string title_of(const TapeView& view, const TapeView::Step& step) {
  const TapeEntry& entry = view.tape[step.first];
  return shortened(!step.module.empty()   ? step.module
                   : entry.kernel.empty() ? entry.name
                                          : entry.name + " (" + entry.kernel + ")",
                   kLongestName);
}

std::string title_of(const TapeTensor& tensor) {
  return shortened(tensor.name, kLongestName) + (tensor.shape.empty() ? "" : text(" ", tensor.shape));
}

std::vector<Box> boxes_of(const TapeView& view) { return BoxMaker(view).boxes; }

}  // namespace lacuna::detail
