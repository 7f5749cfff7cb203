#include <algorithm>
#include <map>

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
#graph { flex: 3; min-width: 0; min-height: 0; cursor: grab; touch-action: none; user-select: none; }
#graph svg { display: block; width: 100%; height: 100%; }
aside { flex: 2; overflow: auto; padding: 0 18px 18px; border-left: 1px solid #d8dce6; }
aside svg { max-width: 100%; height: auto; }
main.wide { flex-direction: column; }
main.wide aside { border-left: none; border-top: 1px solid #d8dce6; }
p { margin: 6px 0; color: #4a5368; }
.notice { margin: 0; padding: 6px 16px; background: #fff6dc; color: inherit; }
.sums { display: flex; flex-wrap: wrap; gap: 0 48px; }
.sum { display: flex; flex-wrap: wrap; gap: 4px 14px; align-items: center; font-size: 20px; }
figure { margin: 0; text-align: center; }
figcaption { font-size: 13px; color: #66708a; }
pre { margin: 0; font: 17px/1.35 ui-monospace, Menlo, Consolas, monospace; white-space: pre-wrap; }
[data-step] { cursor: pointer; }
.folded { cursor: zoom-in; }
.now > rect { stroke: #b3261e; stroke-width: 3; }
.now { font-weight: bold; }
</style></head><body>
<header><h1 id="title"></h1><button id="fold">Fold</button><button id="back">Back</button><button id="next">Next</button>
<input id="step" type="range" min="0" value="0" aria-label="Step"><output id="count"></output>
<button id="out" aria-label="Zoom out">−</button><button id="in" aria-label="Zoom in">+</button>
<button id="fit">Fit</button></header>
)html";

constexpr const char* kPageEnd = R"html(<main><div id="graph"></div><aside id="steps"></aside></main><script>
const byId = (id) => document.getElementById(id);
const graph = byId("graph"), slider = byId("step");
const marked = (name) => graph.querySelectorAll(`[data-${name}]`);
const outer = [];  // The views that the present one is inside, each with its step.
let view, steps, svg, whole, scale, centre, dragged = 0;
let userZooms = false;  // Until then, a graph that is too small to read zooms in on each step.

function look() {
  const width = graph.clientWidth / scale, height = graph.clientHeight / scale;
  svg.setAttribute("viewBox", `${centre.x - width / 2} ${centre.y - height / 2} ${width} ${height}`);
}
const fitting = () => Math.min(graph.clientWidth / whole.width, graph.clientHeight / whole.height, 2);
function fit() {
  scale = fitting();
  centre = {x: whole.width / 2, y: whole.height / 2};
  look();
}
function zoom(factor, fixed = centre) {
  userZooms = true;
  const next = Math.max(fitting(), Math.min(scale * factor, 4));
  centre = {x: fixed.x + (centre.x - fixed.x) * scale / next, y: fixed.y + (centre.y - fixed.y) * scale / next};
  scale = next;
  scale > fitting() ? look() : fit();
}
const inGraph = (x, y) => new DOMPoint(x, y).matrixTransform(svg.getScreenCTM().inverse());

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
  if (!userZooms) at > 0 && fitting() < 0.7 ? ((scale = 1), look()) : fit();
  const now = graph.querySelector(".now")?.getBoundingClientRect();
  if (!now || scale <= fitting()) return;
  centre = inGraph(now.x + now.width / 2, now.y + now.height / 2);
  look();
}
function enter(template, step) {
  view = template;
  userZooms = false;
  const parts = view.content.cloneNode(true);
  svg = parts.querySelector("svg");
  steps = [...parts.querySelectorAll("section")];
  graph.replaceChildren(svg);
  byId("steps").replaceChildren(parts);
  byId("title").textContent = view.dataset.title;
  byId("fold").hidden = outer.length === 0;
  slider.max = steps.length - 1;
  for (const box of marked("step")) {
    box.classList.toggle("folded", "inside" in steps[box.dataset.step].dataset);
    box.onclick = () => dragged > 4 || unfold(+box.dataset.step);
  }
  // A graph that runs from left to right fills the width, above the explanation.
  whole = {width: +svg.getAttribute("width"), height: +svg.getAttribute("height")};
  document.querySelector("main").classList.toggle("wide", whole.width > 1.5 * whole.height);
  fit();
  show(step);
}
function unfold(step) {
  const inside = steps[step]?.dataset.inside;
  if (!inside) return show(step);
  outer.push([view, step]);
  enter(byId(inside), 0);
}
const fold = () => outer.length > 0 && enter(...outer.pop());

slider.oninput = () => show(+slider.value);
const actions = {
  back: () => show(+slider.value - 1), next: () => show(+slider.value + 1), fold,
  fit: () => zoom(0), in: () => zoom(1.4), out: () => zoom(1 / 1.4),
};
for (const [id, action] of Object.entries(actions)) byId(id).onclick = action;
document.onkeydown = (event) => {
  const id = {ArrowLeft: "back", ArrowRight: "next", Escape: "fold", "+": "in", "-": "out", 0: "fit"}[event.key];
  if (id && !event.ctrlKey && !(event.target === slider && event.key.startsWith("Arrow"))) actions[id]();
};
graph.onwheel = (event) => {
  event.preventDefault();
  zoom(Math.exp(-event.deltaY / 400), inGraph(event.clientX, event.clientY));
};
graph.onpointerdown = () => (dragged = 0);
graph.onpointermove = (event) => {
  if (event.buttons !== 1) return;
  dragged += Math.hypot(event.movementX, event.movementY);
  centre = {x: centre.x - event.movementX / scale, y: centre.y - event.movementY / scale};
  look();
};
window.onresize = fit;

const path = location.hash.slice(1).split("/").map((step) => +step || 0), last = path.pop();
enter(byId("view0"), 0);
path.forEach(unfold);
show(last);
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

/// Writes a template for the whole tape and one for the inside of each module, which the script shows in turn. Each
/// has a graph, and a section for each step.
class Views {
 public:
  Views(const TapeView& whole, std::size_t most_ops) : most_ops_(most_ops) { add(whole, "The backward pass", {}); }

  std::string html;

 private:
  /// Returns the template's id.
  std::string add(const TapeView& view, const std::string& title, const Lines& notices) {
    constexpr std::size_t kUnfoldedPerOp = 10;  // The steps of all the insides, for each of most_ops.
    std::string id = text("view", count_++);
    std::string sections = text(
        "<section><h2>", view.steps.empty() ? 0 : view.steps.front().last + 1 - view.steps.back().first,
        " recorded ops</h2><p>Each box is a tensor, with its value. Blue ones are learnable, and dashed ones are "
        "constants. Next, or the right arrow key, runs one gradient rule, starting from the output.</p><p>A rule "
        "multiplies the <b>upstream</b> gradient, which has reached its op's result, by the op's own <b>local</b> "
        "derivative, and adds the product to the input's gradient. Gradients are red.</p><p>Orange marks where a "
        "gradient is cut, grey where it is zero, and pink where it is NaN or infinite. Scroll to zoom, drag to move, "
        "and click on a module to unfold it.</p></section>\n");
    for (const TapeView::Step& step : view.steps) {
      const bool unfolds = !step.module.empty() && step.first < step.last && unfolded_ / kUnfoldedPerOp < most_ops_;
      sections += text("<section hidden", unfolds ? " data-inside='" + add_inside(view, step) + "'>" : ">",
                       explanation_of(view, step), "</section>\n");
    }
    html += text("<template id='", id, "' data-title='", xml_escaped(title), "'>",
                 draw_boxes(boxes_of(view), notices, true), sections, "</template>\n");
    return id;
  }

  std::string add_inside(const TapeView& outer, const TapeView::Step& module) {
    const TapeView inside(outer, module);
    unfolded_ += inside.steps.size();
    return add(inside, title_of(outer, module), inside.notices);
  }

  std::string explanation_of(const TapeView& view, const TapeView::Step& step) {
    int64_t saved_bytes = 0;
    std::string ops;
    for (std::size_t op = step.first; op <= step.last; ++op) {
      saved_bytes += view.tape[op].saved_bytes;
      ops += (ops.empty() ? " Its ops are " : ", ") + xml_escaped(view.tape[op].name);
    }
    std::string words = text("<h2>", xml_escaped(title_of(view, step)), "</h2><p>It was called at ",
                             xml_escaped(text(view.tape[step.first].location)), ", and saves ", saved_bytes, " bytes.",
                             step.module.empty() ? "" : ops + ".", "</p><div class='sums'>");
    for (std::size_t i = 0; i < std::min(step.inputs.size(), TapeView::kMostLinks); ++i)
      words += what_is_passed(view, step, step.inputs[i]);
    words += "</div>";
    for (std::size_t op = step.first; op <= step.last; ++op) {
      Node& node = view.node_of(op);
      const auto* sparse = dynamic_cast<const PatternAnnotation*>(node.annotation.get());
      if (sparse == nullptr || node.checkpoint != nullptr) continue;
      if (!pictures_.contains(op)) pictures_.emplace(op, pictures_of(*sparse, node));
      words += pictures_[op];
    }
    return words;
  }

  static std::string what_is_passed(const TapeView& view, const TapeView::Step& step, const TapeView::Input& input) {
    if (!input.passed.defined()) return "";
    const TapeTensor& tensor = view.tape.tensors()[input.tensor];
    const bool has_other_parts = input.total.defined() && input.total.data_ptr() != input.passed.data_ptr();
    return text("<div><h3>To ", xml_escaped(title_of(tensor)), "</h3><div class='sum'>",
                input.local.defined() ? factors(step.outputs[0].upstream, input.local, tensor.shape) + "=" : "",
                figure("passed back", input.passed), has_other_parts ? "→" + figure("sum so far", input.total) : "",
                "</div></div>");
  }

  std::string pictures_of(const PatternAnnotation& sparse, Node& node) const {
    constexpr std::size_t kMostOps = 32;
    constexpr double kMostWeights = 1 << 24;
    constexpr PictureOptions kSize{.most_matrices = 4};
    if (pictures_.size() >= kMostOps) return text("<p>Only the last ", kMostOps, " sparse ops have pictures.</p>");
    std::string pattern = "<h3>Pattern</h3>" + to_svg(sparse.pattern, kSize);
    if (sparse.weights == nullptr || node.freed) return pattern;
    const std::vector<Tensor> saved = node.read_saved();
    // Attention saves q first, and a softmax its values. Either way this bounds the number of weights.
    const double heads = static_cast<double>(leading(saved[0].shape(), 2).numel());
    const NoGrad no_grad;
    return pattern + "<h3>Weights</h3>" +
           (heads * static_cast<double>(sparse.pattern.nnz()) <= kMostWeights ? to_svg(sparse.weights(saved), kSize)
                                                                              : "<p>Too many to draw.</p>");
  }

  const std::size_t most_ops_;
  std::size_t count_ = 0, unfolded_ = 0;
  std::map<std::size_t, std::string> pictures_;  // By op.
};

}  // namespace

std::string to_html(const Tape& tape, const TapePictureOptions& options) {
  const OpScope scope("to_html");
  const auto unchecked = allow_anomalies();
  const TapeView view(tape, options);
  std::string page = kPageStart;
  for (const std::string& notice : view.notices) page += "<p class='notice'>" + xml_escaped(notice) + "</p>";
  return page + Views(view, options.most_ops).html + kPageEnd;
}

}  // namespace lacuna
