#include "lacuna/inspect/tape_pictures.h"

#include "lacuna/inspect/detail/boxes.h"
#include "lacuna/inspect/detail/markup.h"
#include "lacuna/io/detail/files.h"

namespace lacuna {

using namespace detail;

namespace {

std::string dot_lines(const Lines& lines) {
  std::string label;
  for (const std::string& line : lines) label += dot_escaped(line) + "\\l";
  return label;
}

std::string contents_of(const Box& box) {
  Lines lines = box.lines;
  const Lines gradient = box.gradients.empty() ? Lines() : box.gradients.back().lines;
  for (std::size_t i = 0; i < gradient.size(); ++i)
    (box.kind == Box::Kind::module ? lines[i] : lines.emplace_back()) += gradient[i];
  return dot_lines(lines);
}

}  // namespace

std::string to_dot(const Tape& tape, const TapePictureOptions& options) {
  const OpScope scope("to_dot");
  const TapeView view(tape, options);
  const std::vector<Box> boxes = boxes_of(view);
  std::string dot =
      text("digraph tape {\n  rankdir=LR;\n  label=\"", dot_lines(view.notices),
           "\";\n  node [fontname=\"monospace\", shape=box];\n  edge [fontname=\"monospace\", fontcolor=\"",
           kGradientColour, "\"];\n");
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    const Box& box = boxes[i];
    if (box.kind == Box::Kind::product) continue;
    dot += text("  b", i, " [label=\"", dot_escaped(box.title), "\\n", contents_of(box), "\", style=\"filled",
                box.kind == Box::Kind::constant ? ",dashed"
                : box.kind == Box::Kind::op     ? ",rounded"
                                                : "",
                "\", fillcolor=\"", fill_of(box), "\", tooltip=\"", dot_escaped(box.tooltip), "\"];\n");
    for (const std::size_t input : box.inputs) {
      const Box& source = boxes[input];
      dot += source.kind == Box::Kind::product
                 ? text("  b", source.inputs[0], " -> b", i, " [label=\"", contents_of(source), "\"];\n")
                 : text("  b", input, " -> b", i, ";\n");
    }
  }
  return dot + "}\n";
}

std::string to_svg(const Tape& tape, const TapePictureOptions& options) {
  const OpScope scope("to_svg");
  const TapeView view(tape, options);
  return draw_boxes(boxes_of(view), view.notices, false);
}

void save_dot(const std::filesystem::path& path, const Tape& tape, const TapePictureOptions& options) {
  const OpScope scope("save_dot");
  write_file(path, to_dot(tape, options));
}

void save_svg(const std::filesystem::path& path, const Tape& tape, const TapePictureOptions& options) {
  const OpScope scope("save_svg");
  write_file(path, to_svg(tape, options));
}

void save_html(const std::filesystem::path& path, const Tape& tape, const TapePictureOptions& options) {
  const OpScope scope("save_html");
  write_file(path, to_html(tape, options));
}

}  // namespace lacuna
