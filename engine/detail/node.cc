#include "lacuna/engine/detail/node.h"

#include <atomic>
#include <queue>

namespace lacuna::detail {
namespace {

std::atomic<std::uint64_t> node_count{0};

}  // namespace

std::uint64_t next_node_order() { return node_count; }

Node::Node(std::string_view op, SourceLocation called_at, GradientRule&& gradient_rule)
    : name(op), location(called_at), order(node_count++), rule(std::move(gradient_rule)) {}

Node::~Node() {
  // Each node owns the one before it, so freeing a long chain by recursion would overflow the stack.
  // The first destructor on a thread keeps a list instead, and the ones that it sets off add to it.
  thread_local RecycledVector<std::shared_ptr<GradSlot>>* to_free = nullptr;
  RecycledVector<std::shared_ptr<GradSlot>> list;
  const bool first = to_free == nullptr;
  if (first) to_free = &list;
  const auto put_off = [](std::shared_ptr<GradSlot>& slot) {
    if (slot != nullptr) to_free->push_back(std::move(slot));
  };
  for (auto& input : inputs) put_off(input);
  for (Saved& item : saved) put_off(item.tensor.slot);
  if (!first) return;
  while (!list.empty()) {
    const std::shared_ptr<GradSlot> last = std::move(list.back());
    list.pop_back();
  }
  to_free = nullptr;
}

void Node::read_saved(std::vector<Tensor>& tensors) {
  for (const Saved& item : saved) {
    const Tensor& x = tensors.emplace_back(item.tensor.storage == nullptr ? Tensor() : TensorAccess::wrap(item.tensor));
    if (item.output >= 0) impl(x).slot = {shared_from_this(), &outputs[item.output]};
  }
}

void Node::free() {
  saved.clear();
  rule = nullptr;
  freed = true;
}

void annotate(const Tensor& out, std::shared_ptr<const Annotation> annotation) {
  impl(out).slot->producer->annotation = std::move(annotation);
}

std::vector<Node*> nodes_behind(const GradSlot& root, std::uint64_t earliest) {
  // Taking the latest first, all the users of a node come before it, so its repeats leave the queue together.
  std::priority_queue<std::pair<std::uint64_t, Node*>> waiting;
  const auto reach = [&](const GradSlot* slot) {
    Node* node = slot == nullptr ? nullptr : slot->producer;
    if (node != nullptr && node->order >= earliest) waiting.emplace(node->order, node);
  };
  std::vector<Node*> nodes;
  for (reach(&root); !waiting.empty();) {
    Node* node = waiting.top().second;
    waiting.pop();
    if (!nodes.empty() && nodes.back() == node) continue;
    nodes.push_back(node);
    for (const auto& input : node->inputs) reach(input.get());
  }
  return nodes;
}

}  // namespace lacuna::detail
