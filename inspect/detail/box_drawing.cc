#include <algorithm>
#include <array>
#include <cmath>

#include "lacuna/inspect/detail/boxes.h"
#include "lacuna/inspect/detail/layered_layout.h"
#include "lacuna/inspect/detail/markup.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna::detail {
namespace {

using Kind = Box::Kind;

constexpr int kFontSize = 14;
constexpr double kLetterWidth = 8.5, kLineHeight = 18, kPadding = 9, kMargin = 12, kWidestRow = 1300;

double width_of(const Lines& lines) {
  std::size_t letters = 0;
  for (const std::string& line : lines) letters = std::max(letters, letter_count(line));
  return kLetterWidth * static_cast<double>(letters);
}

/// As from left to right: the width, then the height.
Span size_of(const Box& box) {
  double width = 0;
  std::size_t lines = 0;
  for (const Box::Gradient& gradient : box.gradients) {
    width = std::max(width, width_of(gradient.lines));
    lines = std::max(lines, gradient.lines.size());
  }
  if (box.kind == Kind::product) return {width + 8, kLineHeight};
  const bool is_beside = box.kind == Kind::module;
  width = std::max({width_of({box.title}), width_of(box.lines) + (is_beside ? width : 0), width});
  lines = 1 + box.lines.size() + (is_beside ? 0 : lines);
  return {width + 2 * kPadding, kLineHeight * static_cast<double>(lines) + kPadding + 3};
}

/// Tensors, ops and products take turns, so that a layer holds one kind. Results stay beside their op.
std::vector<LayoutNode> in_layers(const std::vector<Box>& boxes) {
  std::vector<LayoutNode> nodes;
  nodes.reserve(boxes.size());
  for (const Box& box : boxes) nodes.push_back({size_of(box), 0, box.inputs});
  for (std::size_t i = boxes.size(); i-- > 0;) {
    const std::size_t turn = boxes[i].step == 0 ? 0 : boxes[i].kind == Kind::product ? 2 : 1;
    while (nodes[i].layer % 3 != turn) ++nodes[i].layer;
    for (const std::size_t input : boxes[i].inputs)
      nodes[input].layer = std::max(nodes[input].layer, nodes[i].layer + 1);
  }
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    if (boxes[i].step == 0 && !boxes[i].inputs.empty()) nodes[i].layer = nodes[boxes[i].inputs[0]].layer - 1;
  }
  return nodes;
}

std::string lines_at(const Lines& lines, double x, double top) {
  std::string svg;
  for (const std::string& line : lines) {
    top += kLineHeight;
    svg += text("<text x='", std::lround(x), "' y='", std::lround(top - 4), "'>", xml_escaped(line), "</text>");
  }
  return svg;
}

/// With its top left corner at the origin.
std::string draw_box(const Box& box, Span size, bool for_steps) {
  const bool is_product = box.kind == Kind::product, is_op = box.kind == Kind::op;
  const std::string frame = text("<rect width='", std::lround(size.along), "' height='", std::lround(size.across),
                                 "' fill='", fill_of(box), "'");
  std::string svg = box.tooltip.empty() ? "" : "<title>" + xml_escaped(box.tooltip) + "</title>";
  double left = is_product ? 4 : kPadding, top = is_product ? 0 : 5;
  if (!is_product) {
    svg += text(frame, " rx='", is_op ? 15 : 4, "' stroke='#59637a'",
                box.kind == Kind::constant ? " stroke-dasharray='4 3'" : "", "/><g font-weight='bold'>",
                lines_at({box.title}, kPadding, top), "</g>", lines_at(box.lines, kPadding, top + kLineHeight));
    const bool is_beside = box.kind == Kind::module;
    left += is_beside ? width_of(box.lines) : 0;
    top += kLineHeight * static_cast<double>(is_beside ? 1 : 1 + box.lines.size());
  }
  for (std::size_t i = 0; i < box.gradients.size(); ++i) {
    const bool is_last = i + 1 == box.gradients.size();
    if (!for_steps && !is_last) continue;
    svg += text("<g fill='", kGradientColour, "'", for_steps ? text(" data-from='", box.gradients[i].step, "'") : "",
                is_last ? "" : text(" data-until='", box.gradients[i + 1].step, "'"), ">",
                is_product ? frame + " rx='4'/>" : "", lines_at(box.gradients[i].lines, left, top), "</g>");
  }
  return svg;
}

}  // namespace

const char* fill_of(const Box& box) {
  constexpr std::array kFills{"#dfebff", "#ffffff", "#f1f2f5", "#ffeeba", "#efe6fa", "#fdeeec"};
  constexpr std::array kTroubleFills{"", "#c4c9d4", "#ffb866", "#ff9e9e"};
  return box.trouble == Trouble::none ? kFills[static_cast<std::size_t>(box.kind)]
                                      : kTroubleFills[static_cast<std::size_t>(box.trouble)];
}

std::string draw_boxes(const std::vector<Box>& boxes, const Lines& notices, bool for_steps) {
  std::vector<LayoutNode> nodes = in_layers(boxes);
  Layout layout = layered_layout(nodes);
  const bool is_downward = layout.size.along > kWidestRow;
  const auto upright = [&](Span span) { return is_downward ? Span{span.across, span.along} : span; };
  if (is_downward) {
    for (LayoutNode& node : nodes) node.size = upright(node.size);
    layout = layered_layout(nodes);
  }
  const auto point = [&](Span at) {
    return text(std::lround(upright(at).along + kMargin), " ", std::lround(upright(at).across + kMargin), " ");
  };

  const auto [width, height] = upright(layout.size);
  std::string svg =
      svg_start(std::lround(std::max(width, width_of(notices)) + 2 * kMargin),
                std::lround(height + kLineHeight * static_cast<double>(notices.size()) + 2 * kMargin), kFontSize);
  svg +=
      "<style>text { white-space: pre; }</style><marker id='tip' viewBox='0 0 8 8' refX='8' refY='4' markerWidth='6' "
      "markerHeight='6' orient='auto'><path d='M0 0L8 4L0 8z' fill='#7c869c'/></marker>\n"
      "<g fill='none' stroke='#7c869c' stroke-width='1.4'>";
  for (const auto& [from, end, bend_begin, bend_end, node] : layout.links) {
    const bool has_tip = node && boxes[*node].kind != Kind::product;
    const Span to{node && !has_tip ? layout.centres[*node].along : end.along, end.across};
    const double last = bend_end - (has_tip ? 7 : 0), middle = (bend_begin + last) / 2;
    svg += text("<path d='M", point(from), "L", point({bend_begin, from.across}), "C", point({middle, from.across}),
                point({middle, to.across}), point({last, to.across}), "L", point(to),
                has_tip ? "' marker-end='url(#tip)'/>\n" : "'/>\n");
  }
  svg += "</g>\n";
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    const Span centre = layout.centres[i], size = nodes[i].size;
    svg += text("<g transform='translate(", point({centre.along - size.along / 2, centre.across - size.across / 2}),
                ")'", for_steps && boxes[i].step > 0 ? text(" data-step='", boxes[i].step, "'") : "", ">",
                draw_box(boxes[i], upright(size), for_steps), "</g>\n");
  }
  return svg + "<g fill='#66708a'>" + lines_at(notices, kMargin, height + kMargin + 6) + "</g></svg>\n";
}

}  // namespace lacuna::detail
