#include <algorithm>

#include "lacuna/engine/detail/node.h"
#include "lacuna/engine/modes.h"
#include "lacuna/inspect/detail/box_drawing.h"
#include "lacuna/inspect/detail/markup.h"
#include "lacuna/inspect/detail/numbers.h"
#include "lacuna/inspect/detail/page_parts.h"
#include "lacuna/inspect/pattern_pictures.h"
#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/sparse/products/pattern_annotation.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

std::string figure(const std::string& caption, const Tensor& x, bool in_full = false) {
  std::string numbers;
  for (const std::string& line :
       in_full || is_small(x) ? grid_of(x) : Lines{preview(x, 3), "norm " + spelled(norm_of(x))})
    numbers += line + "\n";
  return text("<figure><pre>", numbers, "</pre><figcaption>", caption, "</figcaption></figure>");
}

/// Upstream times local: element by element where the Jacobian is diagonal, and else as a row times a matrix.
std::string factors(const Tensor& upstream, const Tensor& local, const Shape& shape) {
  const std::vector<double> slopes = local.to_vector<double>();
  bool is_diagonal = upstream.shape() == shape;
  for (std::int64_t i = 0; i < local.numel(); ++i)
    is_diagonal = is_diagonal && (i % (local.size(1) + 1) == 0 || slopes[i] == 0);
  if (!is_diagonal)
    return figure("upstream, as a row", reshaped(upstream, {upstream.numel()}), true) + "×" +
           figure("local Jacobian", local, true);
  return figure("upstream", upstream) + "×" +
         figure(local.numel() == 1 ? "local" : "local, element by element",
                reshaped(view(local, {local.size(0)}, {local.size(1) + 1}), shape));
}

/// Writes one section for each step, which the script shows in turn.
class Sections {
 public:
  explicit Sections(const TapeView& view) : view_(view) {
    html =
        text("<section><h2>", view.tape.size(),
             " recorded ops</h2><p>Each box is a tensor, with its value. Blue ones are learnable, and dashed ones are "
             "constants. Next, or the right arrow key, runs one gradient rule, starting from the output.</p><p>A rule "
             "multiplies the <b>upstream</b> gradient, which has reached its op's result, by the op's own <b>local</b> "
             "derivative, and adds the product to the input's gradient. Gradients are red.</p></section>\n");
    for (const TapeView::Step& step : view.steps) add_step(step);
  }

  std::string html;

 private:
  void add_step(const TapeView::Step& step) {
    std::int64_t saved_bytes = 0;
    std::string ops;
    for (std::size_t op = step.first; op <= step.last; ++op) {
      saved_bytes += view_.tape[op].saved_bytes;
      ops += (ops.empty() ? " Its ops are " : ", ") + xml_escaped(view_.tape[op].name);
    }
    html += text("<section hidden><h2>", xml_escaped(title_of(view_, step)), "</h2><p>It was called at ",
                 xml_escaped(text(view_.tape[step.first].location)), ", and saves ", saved_bytes, " bytes.",
                 step.module.empty() ? "" : ops + ".", "</p><div class='sums'>");
    for (std::size_t i = 0; i < std::min(step.inputs.size(), TapeView::kMostLinks); ++i)
      add_input(step, step.inputs[i]);
    html += "</div>";
    for (std::size_t op = step.first; op <= step.last; ++op) {
      Node& node = view_.node_of(op);
      const auto* sparse = dynamic_cast<const PatternAnnotation*>(node.annotation.get());
      if (sparse != nullptr && node.checkpoint == nullptr) add_pictures(*sparse, node);
    }
    html += "</section>\n";
  }

  void add_input(const TapeView::Step& step, const TapeView::Input& input) {
    if (!input.passed.defined()) return;
    const TapeTensor& tensor = view_.tape.tensors()[input.tensor];
    html += text("<div><h3>To ", xml_escaped(title_of(tensor)), "</h3><div class='sum'>",
                 input.local.defined() ? factors(step.outputs[0].upstream, input.local, tensor.shape) + "=" : "",
                 figure("passed back", input.passed));
    if (input.total.defined() && input.total.data_ptr() != input.passed.data_ptr())
      html += "→" + figure("sum so far", input.total);
    html += "</div></div>";
  }

  void add_pictures(const PatternAnnotation& sparse, Node& node) {
    constexpr int kMostOps = 32;
    constexpr double kMostWeights = 1 << 24;
    constexpr PictureOptions kSize{.most_matrices = 4};
    if (++pictured_ > kMostOps) {
      html += text("<p>Only the last ", kMostOps, " sparse ops have pictures.</p>");
      return;
    }
    html += "<h3>Pattern</h3>" + to_svg(sparse.pattern, kSize);
    if (sparse.weights == nullptr || node.freed) return;
    const std::vector<Tensor> saved = node.read_saved();
    // Attention saves q first, and a softmax its values. Either way this bounds the number of weights.
    const double heads = static_cast<double>(leading(saved[0].shape(), 2).numel());
    const NoGrad no_grad;
    html += "<h3>Weights</h3>" + (heads * static_cast<double>(sparse.pattern.nnz()) <= kMostWeights
                                      ? to_svg(sparse.weights(saved), kSize)
                                      : "<p>Too many to draw.</p>");
  }

  const TapeView& view_;
  int pictured_ = 0;
};

}  // namespace

std::string to_html(const Tape& tape, const TapePictureOptions& options) {
  const OpScope scope("to_html");
  const auto unchecked = allow_anomalies();
  const TapeView view(tape, options);
  std::string page = kPageStart;
  for (const std::string& notice : view.notices) page += "<p class='notice'>" + xml_escaped(notice) + "</p>";
  return page + "<main><div id='graph'>" + draw_boxes(boxes_of(view), {}, true) + "</div><aside>" +
         Sections(view).html + "</aside></main>\n" + kPageEnd;
}

}  // namespace lacuna
