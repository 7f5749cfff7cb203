#include "lacuna/inspect/tape_pictures.h"

#include "lacuna/inspect/detail/markup.h"
#include "lacuna/inspect/detail/tape_view.h"
#include "lacuna/io/detail/files.h"

namespace lacuna {

using namespace detail;

std::string to_dot(const Tape& tape, TapePictureOptions options) {
  const OpScope scope("to_dot");
  const TapeView view(tape, options);
  const auto line = [](const std::string& words) { return dot_escaped(shortened(words, 200)) + "\\n"; };
  std::string dot = "digraph tape {\n  node [fontname=\"monospace\"];\n";
  if (!view.notice.empty()) dot += "  label=\"" + view.notice + "\";\n";
  for (const TapeView::Row& row : view.rows) {
    const TapeTensor& tensor = tape.tensors()[row.tensor];
    dot += text("  t", row.tensor, " [label=\"", line(view.origin(row)), line(text(tensor.name, " ", tensor.shape)),
                row.op == nullptr ? "\"" : line(short_location(row.op->location)) + "\", shape=box",
                tensor.requires_grad ? "" : ", style=dashed", "];\n");
    for (const std::size_t input : row.sources) dot += text("  t", input, " -> t", row.tensor, ";\n");
  }
  return dot + "}\n";
}

std::string to_svg(const Tape& tape, TapePictureOptions options) {
  const OpScope scope("to_svg");
  return draw_tape(TapeView(tape, options), false);
}

void save_dot(const std::filesystem::path& path, const Tape& tape, TapePictureOptions options) {
  const OpScope scope("save_dot");
  write_file(path, to_dot(tape, options));
}

void save_svg(const std::filesystem::path& path, const Tape& tape, TapePictureOptions options) {
  const OpScope scope("save_svg");
  write_file(path, to_svg(tape, options));
}

void save_html(const std::filesystem::path& path, const Tape& tape, TapePictureOptions options) {
  const OpScope scope("save_html");
  write_file(path, to_html(tape, options));
}

}  // namespace lacuna
