#include "examples/graph_attention/dataset.h"

#include <string>

#include "examples/common/files.h"

namespace graph_attention {
namespace {

using examples::require;
using std::int64_t;

Tensor load_numbers(const std::filesystem::path& path, int64_t limit) {
  const Tensor numbers = load_npy(path);
  require(numbers.dim() == 1 && numbers.numel() > 0 && !is_floating_point(numbers.dtype()) &&
              numbers.dtype() != DType::boolean,
          path.string() + " must be a list of whole numbers, with at least one");
  Tensor wide = to(numbers, DType::i64);
  require(amin(wide).item<int64_t>() >= 0 && amax(wide).item<int64_t>() < limit,
          path.string() + " must hold numbers from 0 to " + std::to_string(limit - 1));
  return wide;
}

Dataset assemble(const Pattern& links, const CsrTensor& features, const Tensor& labels,
                 const std::vector<Tensor>& splits, Device device) {
  const Tensor totals = matmul(features.with_values(abs(features.values())), ones({features.shape()[1]}));
  const Tensor scaled = features.values() / index_select(clamp(totals, 1e-12, 1e30), 0, features.pattern().rows());
  return {to(patterns::with_self_loops(patterns::symmetrize(links)), device),
          to(features.with_values(scaled), device),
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
  const Tensor labels = load_numbers(folder / "labels.npy", nodes);
  require(links.shape()[1] == nodes, "adjacency.mtx must be square");
  require(features.shape()[0] == nodes && labels.numel() == nodes,
          "features.mtx and labels.npy must have a row for each of the " + std::to_string(nodes) + " nodes");
  require(all(isfinite(features.values())).item<bool>(), "features.mtx holds a NaN or an infinity");
  std::vector<Tensor> splits;
  Tensor uses = zeros({nodes});
  for (const char* name : {"train.npy", "val.npy", "test.npy"}) {
    splits.push_back(load_numbers(folder / name, nodes));
    uses = index_add(uses, 0, splits.back(), ones(splits.back().shape()));
  }
  require(amax(uses).item<int>() == 1, "a node is listed twice in train.npy, val.npy and test.npy");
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
