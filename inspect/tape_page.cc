#include <algorithm>

#include "lacuna/engine/detail/anomaly.h"
#include "lacuna/engine/detail/tape_state.h"
#include "lacuna/engine/modes.h"
#include "lacuna/inspect/detail/markup.h"
#include "lacuna/inspect/detail/numbers.h"
#include "lacuna/inspect/detail/page_parts.h"
#include "lacuna/inspect/detail/tape_view.h"
#include "lacuna/inspect/pattern_pictures.h"
#include "lacuna/sparse/products/pattern_annotation.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

std::string table_row(const char* heading, const Tensor& x) {
  const std::string size = x.defined() && x.numel() > 1 ? " norm " + spelled(norm_of(x)) : "";
  return text("<tr><th>", heading, "<td>", x.defined() ? preview(x) + size : "none");
}

std::string numbers(const std::vector<std::size_t>& list) {
  std::string joined;
  for (const std::size_t number : list) joined += text(number, " ");
  return joined;
}

/// Writes one section for each step, which the script shows in turn.
class Sections {
 public:
  explicit Sections(const TapeView& view) : tape_(view.tape) {
    const std::vector<Node*>& nodes = TapeState::listing_of(tape_).nodes;
    const bool is_freed = std::ranges::any_of(nodes, &Node::freed);
    html = text(
        "<section><h2>", tape_.size(),
        " recorded ops</h2><p>Each row is a tensor, and its line leads down to the ops that read it. ",
        "Next, or the right arrow key, runs one gradient rule, from the last op up. Red numbers are the norms of the "
        "gradients so far.</p>",
        is_freed
            ? "<p>A backward pass has freed this tape, so there are no gradients to show. Write the page before it.</p>"
            : "",
        std::ranges::any_of(nodes, [](const Node* node) { return node->values == nullptr; })
            ? "<p>Only values that were named or saved are shown. Record under KeepValues to see all.</p>"
            : "",
        "</section>\n");
    for (std::size_t op = tape_.size(); op-- > view.first_op;) {
      add_step(tape_[op], *TapeState::listing_of(tape_).nodes_of[op][0], is_freed ? std::nullopt : tape_.step());
    }
  }

  std::string html;

 private:
  void add_step(const TapeEntry& entry, Node& node, const std::optional<TapeStep>& step) {
    html += text("<section hidden data-input='", numbers(entry.inputs), "' data-output='", numbers(entry.outputs),
                 "'><h2>", xml_escaped(entry.name), "</h2><p>Called at ", xml_escaped(text(entry.location)), "; saves ",
                 entry.saved_bytes, " bytes", entry.kernel.empty() ? "" : "; kernel " + entry.kernel,
                 ".</p><h3>Output</h3>");
    for (std::size_t i = 0; i < entry.outputs.size(); ++i)
      add_tensor(entry.outputs[i], step ? table_row("gradient", step->received[i]) : "");
    html += "<h3>Inputs</h3>";
    for (std::size_t i = 0; i < entry.inputs.size(); ++i) {
      const Tensor total = tape_.grad(entry.inputs[i]), passed = step ? step->passed[i] : Tensor();
      add_tensor(entry.inputs[i], !total.defined() ? ""
                                                   : table_row("gets here", passed) +
                                                         (total.is_same(passed) ? "" : table_row("sum so far", total)));
    }
    const auto* sparse = dynamic_cast<const PatternAnnotation*>(node.annotation.get());
    if (sparse != nullptr && node.checkpoint == nullptr) add_pictures(*sparse, node);
    html += "</section>\n";
  }

  void add_tensor(std::size_t number, const std::string& gradient_rows) {
    const TapeTensor& tensor = tape_.tensors()[number];
    const Tensor gradient = tape_.grad(number);
    html += text("<table data-tensor='", number, gradient.defined() ? "' data-norm='" + spelled(norm_of(gradient)) : "",
                 "'><caption>", xml_escaped(tensor.name), " ", tensor.shape, " ", tensor.dtype, "</caption>",
                 tensor.value.defined() ? table_row("value", tensor.value) : "", gradient_rows, "</table>");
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

  Tape tape_;
  int pictured_ = 0;
};

}  // namespace

std::string to_html(const Tape& tape, TapePictureOptions options) {
  const OpScope scope("to_html");
  const auto unchecked = allow_anomalies();
  const TapeView view(tape, options);
  return kPageStart + (view.notice.empty() ? "" : "<p class='notice'>" + view.notice + "</p>") +
         "<main><div id='graph'>" + draw_tape(view, true) + "</div><aside>" + Sections(view).html +
         "</aside></main>\n" + kPageEnd;
}

}  // namespace lacuna
