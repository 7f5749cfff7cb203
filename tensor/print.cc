#include <algorithm>
#include <array>
#include <iomanip>
#include <sstream>

#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/tensor.h"

namespace lacuna {
namespace {

constexpr int64_t kMostInFull = 1000;
constexpr int64_t kEdge = 3;

/// The first and last kEdge places of every longer dimension, gathered on the tensor's own device.
Tensor edges(Tensor x) {
  for (int dim = 0; dim < x.dim(); ++dim) {
    if (x.size(dim) <= 2 * kEdge) continue;
    Shape shape = x.shape();
    shape[dim] = 2 * kEdge;
    // Broadcast dimensions stay broadcast: their size may be far beyond the memory.
    Shape stored = shape;
    for (int other = 0; other < x.dim(); ++other) {
      if (other != dim && x.strides()[other] == 0) stored[other] = 1;
    }
    const Tensor kept = empty(stored, x.options());
    for (const auto& [to, from] : {std::pair{int64_t{0}, int64_t{0}}, {kEdge, x.size(dim) - kEdge}}) {
      stored[dim] = kEdge;
      detail::copy(detail::narrowed(kept, dim, to, kEdge),
                   detail::view(x, stored, x.strides(), from * x.strides()[dim]));
    }
    x = detail::broadcast(kept, shape);
  }
  return x;
}

template <class T>
std::vector<std::string> spell(const Tensor& x, std::streamsize precision) {
  std::vector<std::string> cells;
  for (const T value : x.to_vector<T>()) {
    std::ostringstream cell;
    cell << std::boolalpha << std::setprecision(static_cast<int>(precision)) << value;
    cells.push_back(cell.str());
  }
  return cells;
}

struct Grid {
  Shape shape;
  bool shortened;
  std::vector<std::string> cells;
  std::size_t width = 0;
  std::size_t next = 0;

  void print(std::ostream& stream, int dim) {
    const int rank = static_cast<int>(shape.size());
    if (dim == rank) {
      const std::string& cell = cells[next++];
      stream << std::string(width - cell.size(), ' ') << cell;
      return;
    }
    const std::string separator =
        dim == rank - 1 ? ", " : "," + std::string(rank - dim - 1, '\n') + std::string(dim + 1, ' ');
    const bool cut = shortened && shape[dim] > 2 * kEdge;
    stream << '[';
    for (int64_t at = 0; at < (cut ? 2 * kEdge : shape[dim]); ++at) {
      if (at > 0) stream << separator;
      if (cut && at == kEdge) stream << "..." << separator;
      print(stream, dim + 1);
    }
    stream << ']';
  }
};

}  // namespace

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  static constexpr std::array kNames{"f64", "f32", "f16", "bf16", "i64", "i32", "u8", "boolean"};
  return stream << kNames.at(static_cast<std::size_t>(dtype));
}

std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) {
  if (!tensor.defined()) return stream << "(undefined tensor)";
  if (tensor.numel() == 0) {
    stream << "[]";
  } else {
    Grid grid{.shape = tensor.shape(), .shortened = tensor.numel() > kMostInFull, .cells = {}};
    const Tensor shown = grid.shortened ? edges(tensor) : tensor;
    const auto spell_cells = is_floating_point(tensor.dtype())  ? spell<double>
                             : tensor.dtype() == DType::boolean ? spell<bool>
                                                                : spell<int64_t>;
    grid.cells = spell_cells(shown, stream.precision());
    for (const std::string& cell : grid.cells) grid.width = std::max(grid.width, cell.size());
    grid.print(stream, 0);
  }
  stream << " (" << tensor.dtype() << ' ' << tensor.shape() << ", " << tensor.device();
  return stream << (tensor.requires_grad() ? ", requires grad)" : ")");
}

}  // namespace lacuna
