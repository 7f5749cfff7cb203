#include <algorithm>

#include "lacuna/engine/detail/node.h"
#include "lacuna/engine/modes.h"
#include "lacuna/inspect/detail/boxes.h"
#include "lacuna/inspect/detail/markup.h"
#include "lacuna/inspect/detail/numbers.h"
#include "lacuna/inspect/pattern_pictures.h"
#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/sparse/products/pattern_annotation.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

// The fixed parts of the page. No text of the user's ever goes into the script.

constexpr const char* kPageStart = R"html(<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>A Lacuna tape</title><link rel="icon" href="data:,"><style>
body { margin: 0; height: 100vh; display: flex; flex-direction: column; font: 15px/1.45 system-ui, sans-serif;
       color: #1c2330; background: #fff; }
header { display: flex; flex-wrap: wrap; gap: 10px; align-items: center; padding: 10px 16px;
         border-bottom: 1px solid #d8dce6; }
h1 { font-size: 17px; margin: 0 10px 0 0; }
h2 { font-size: 17px; margin: 14px 0 2px; overflow-wrap: anywhere; }
h3 { font-size: 15px; margin: 12px 0 4px; }
button { font: inherit; padding: 3px 12px; }
input { flex: 1; max-width: 420px; }
main { flex: 1; min-height: 0; display: flex; }
#graph { flex: 3; min-width: 0; display: flex; overflow: auto; padding: 8px; }
#graph svg { flex: none; margin: auto; }
aside { flex: 2; overflow: auto; padding: 0 18px 18px; border-left: 1px solid #d8dce6; }
aside svg { max-width: 100%; height: auto; }
main.wide { flex-direction: column; }
main.wide #graph { min-height: 0; }
main.wide #graph svg { width: 100%; height: 100%; }
main.wide aside { border-left: none; border-top: 1px solid #d8dce6; }
p { margin: 6px 0; color: #4a5368; }
.notice { margin: 0; padding: 6px 16px; background: #fff6dc; color: inherit; }
.sums { display: flex; flex-wrap: wrap; gap: 0 48px; }
.sum { display: flex; flex-wrap: wrap; gap: 4px 14px; align-items: center; font-size: 20px; }
figure { margin: 0; text-align: center; }
figcaption { font-size: 13px; color: #66708a; }
pre { margin: 0; font: 17px/1.35 ui-monospace, Menlo, Consolas, monospace; white-space: pre-wrap; }
[data-step] { cursor: pointer; }
.now > rect { stroke: #b3261e; stroke-width: 3; }
.now { font-weight: bold; }
</style></head><body>
<header><h1>The backward pass</h1><button id="back">Back</button><button id="next">Next</button>
<input id="step" type="range" min="0" value="0" aria-label="Step"><output id="count"></output></header>
)html";

constexpr const char* kPageEnd = R"html(<script>
const byId = (id) => document.getElementById(id);
const steps = [...document.querySelectorAll("section")], slider = byId("step");
const marked = (name) => document.querySelectorAll(`#graph [data-${name}]`);
function show(wanted) {
  const at = Math.max(0, Math.min(steps.length - 1, wanted));
  slider.value = at;
  byId("count").textContent = `step ${at} of ${steps.length - 1}`;
  byId("back").disabled = at === 0;
  byId("next").disabled = at === steps.length - 1;
  steps.forEach((step, i) => (step.hidden = i !== at));
  for (const part of marked("from")) {
    part.style.display = +part.dataset.from <= at && !(+part.dataset.until <= at) ? "" : "none";
  }
  for (const box of marked("step")) box.classList.toggle("now", +box.dataset.step === at);
  document.querySelector(`#graph [data-step="${at || 1}"]`)?.scrollIntoView({block: "center", inline: "center"});
}
slider.max = steps.length - 1;
slider.oninput = () => show(+slider.value);
byId("back").onclick = () => show(+slider.value - 1);
byId("next").onclick = () => show(+slider.value + 1);
document.onkeydown = (event) => {
  const by = {ArrowLeft: -1, ArrowRight: 1}[event.key];
  if (by && event.target !== slider) show(+slider.value + by);
};
for (const box of marked("step")) box.onclick = () => show(+box.dataset.step);
// A short graph that runs from left to right fills the width, above the explanation.
const {width, height} = document.querySelector("#graph svg").viewBox.baseVal;
document.querySelector("main").classList.toggle("wide", width > 1.5 * height && width < 1400);
show(+location.hash.slice(1) || 0);
</script></body></html>
)html";

/// The first few elements, on one line.
std::string preview(const Tensor& x, int64_t most) {
  Tensor corner = x;
  for (int dim = 0; dim < x.dim(); ++dim) {
    const int64_t inner = std::max<int64_t>(1, product(x.shape(), dim + 1, x.dim()));
    corner = narrowed(corner, dim, 0, std::min(x.size(dim), (most - 1) / inner + 1));
  }
  const std::vector<double> values = corner.to_vector<double>();
  std::string line;
  for (int64_t i = 0; i < std::min(most, x.numel()); ++i) line += (i > 0 ? ", " : "") + spelled(values[i]);
  return x.dim() == 0 ? line : "[" + line + (x.numel() > most ? ", ...]" : "]");
}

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
  for (int64_t i = 0; i < local.numel(); ++i)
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
    int64_t saved_bytes = 0;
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
