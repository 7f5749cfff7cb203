#include "lacuna/engine/detail/node.h"

#include <algorithm>
#include <unordered_set>

namespace lacuna::detail {

Node::~Node() {
  // Each node owns the one before it, so freeing a long chain by recursion would overflow the stack.
  // The first destructor on a thread keeps a list instead, and the ones that it sets off add to it.
  thread_local std::vector<std::shared_ptr<GradSlot>>* to_free = nullptr;
  std::vector<std::shared_ptr<GradSlot>> list;
  const bool first = to_free == nullptr;
  if (first) to_free = &list;
  for (auto& input : inputs) to_free->push_back(std::move(input));
  for (Saved& item : saved) to_free->push_back(std::move(item.tensor.slot));
  if (!first) return;
  while (!list.empty()) {
    const std::shared_ptr<GradSlot> last = std::move(list.back());
    list.pop_back();
  }
  to_free = nullptr;
}

std::vector<Tensor> Node::saved_tensors() {
  std::vector<Tensor> tensors(saved.size());
  for (std::size_t i = 0; i < saved.size(); ++i) {
    if (saved[i].tensor.storage == nullptr) continue;
    tensors[i] = TensorAccess::wrap(saved[i].tensor);
    if (saved[i].output >= 0) impl(tensors[i]).slot = output_slot(saved[i].output);
  }
  return tensors;
}

std::vector<Node*> nodes_behind(const GradSlot& root, std::uint64_t earliest) {
  std::vector<Node*> nodes;
  std::unordered_set<const Node*> seen;
  const auto visit = [&](const GradSlot* slot) {
    Node* node = slot == nullptr ? nullptr : slot->producer;
    if (node != nullptr && node->order >= earliest && seen.insert(node).second) nodes.push_back(node);
  };
  visit(&root);
  for (std::size_t next = 0; next < nodes.size();) {
    for (const auto& input : nodes[next++]->inputs) visit(input.get());
  }
  std::ranges::sort(nodes, {}, &Node::order);
  return nodes;
}

}  // namespace lacuna::detail
