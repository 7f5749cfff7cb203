#include "lacuna/engine/tape.h"

#include <algorithm>
#include <array>
#include <ostream>

#include "lacuna/engine/detail/node.h"

namespace lacuna {

using namespace detail;

Tape::Tape(const Tensor& out) {
  const OpScope scope("Tape");
  require_defined(out, "out");
  if (!out.requires_grad()) return;
  for (const Node* node : nodes_behind(*impl(out).slot)) {
    TapeEntry entry{.name = node->name, .location = node->location};
    for (const GradSlot& output : node->outputs) entry.output_shapes.push_back(output.shape);
    for (const Saved& saved : node->saved)
      entry.saved_bytes += saved.tensor.numel * element_size(saved.tensor.options.dtype);
    entries_.push_back(std::move(entry));
  }
}

std::ostream& operator<<(std::ostream& stream, const Tape& tape) {
  using Row = std::array<std::string, 5>;
  std::vector<Row> rows{{"#", "op", "output", "saved bytes", "called at"}};
  for (const TapeEntry& entry : tape) {
    std::string shapes;
    for (const Shape& shape : entry.output_shapes) shapes += text(shapes.empty() ? "" : " ", shape);
    rows.push_back({text(rows.size() - 1), entry.name, shapes, text(entry.saved_bytes), text(entry.location)});
  }
  for (std::size_t column = 0; column + 1 < Row().size(); ++column) {
    std::size_t width = 0;
    for (const Row& row : rows) width = std::max(width, row[column].size());
    for (Row& row : rows) row[column].resize(width + 2, ' ');
  }
  for (const Row& row : rows) {
    for (const std::string& cell : row) stream << cell;
    stream << '\n';
  }
  return stream;
}

}  // namespace lacuna
