#include "examples/graph_attention/dataset.h"

#include <string>

#include "examples/common/files.h"

namespace graph_attention {
namespace {

using examples::require;
using std::int64_t;

Tensor load_numbers(const std::filesystem::path& path, int64_t least, int64_t limit) {
  const Tensor numbers = load_npy(path);
  require(numbers.dim() == 1 && numbers.numel() > 0 && !is_floating_point(numbers.dtype()) &&
              numbers.dtype() != DType::boolean,
          path.string() + " must be a list of whole numbers, with at least one");
  Tensor wide = to(numbers, DType::i64);
  require(amin(wide).item<int64_t>() >= least && amax(wide).item<int64_t>() < limit,
          path.string() + " must hold numbers from " + std::to_string(least) + " to " + std::to_string(limit - 1));
  return wide;
}

Dataset assemble(const Pattern& links, const CsrTensor& features, const Tensor& labels,
                 const std::vector<Tensor>& splits, Device device) {
  const Tensor totals = clamp(sum(features.with_values(abs(features.values())), 1), 1e-12, 1e30);
  return {to(patterns::with_self_loops(patterns::symmetrize(links)), device),
          to(features / unsqueeze(totals, 1), device),
          to(labels, device),
          amax(labels).item<int64_t>() + 1,
          to(splits[0], device),
          to(splits[1], device),
          to(splits[2], device)};
}

}  // namespace

Dataset load_dataset(const std::filesystem::path& folder, Device device) {
  require(std::filesystem::is_directory(folder), folder.string() + " is not a folder");
  const Pattern links = load_matrix_market(folder / "adjacency.mtx").pattern();
  const CsrTensor features = load_matrix_market(folder / "features.mtx");
  const int64_t nodes = links.shape()[0];
  const Tensor labels = load_numbers(folder / "labels.npy", -1, nodes);
  require(links.shape()[1] == nodes, "adjacency.mtx must be square");
  require(features.shape()[0] == nodes && labels.numel() == nodes,
          "features.mtx and labels.npy must have a row for each of the " + std::to_string(nodes) + " nodes");
  require(all(isfinite(features.values())).item<bool>(), "features.mtx holds a NaN or an infinity");
  std::vector<Tensor> splits{load_numbers(folder / "train.npy", 0, nodes), load_numbers(folder / "val.npy", 0, nodes)};
  require(all(index_select(labels, 0, cat(splits)) >= 0).item<bool>(),
          "train.npy or val.npy lists a node that has no label");
  const Tensor test =
      std::filesystem::exists(folder / "test.npy") ? load_numbers(folder / "test.npy", 0, nodes) : arange(0);
  require(amax(bincount(cat({splits[0], splits[1], test}))).item<int>() == 1,
          "a node is listed twice in train.npy, val.npy and test.npy");
  splits.push_back(index_select(test, 0, flatten(nonzero(index_select(labels, 0, test) >= 0))));
  return assemble(links, features, labels, splits, device);
}

Dataset generate_dataset(Device device) {
  constexpr int64_t kNodes = 2000, kClasses = 5, kWords = 500;
  Generator generator(0);
  const Tensor labels = randint(0, kClasses, {kNodes}, generator), topics = randint(0, kClasses, {kWords}, generator);
  // Each pair is drawn with one probability if the classes agree, and with another if not.
  const auto pairs = [&](const Tensor& others, double if_alike, double if_not) {
    const Tensor alike = eq(unsqueeze(labels, 1), others), draws = rand(alike.shape(), generator);
    return where(alike, draws < if_alike, draws < if_not);
  };
  const Pattern links = Pattern::from_dense(pairs(labels, 0.005, 0.0003));
  const CsrTensor features = to(to_csr(pairs(topics, 0.07, 0.025)), DType::f32);
  return assemble(links, features, labels, {arange(100), arange(100, 600), arange(1000, 2000)}, device);
}

}  // namespace graph_attention
