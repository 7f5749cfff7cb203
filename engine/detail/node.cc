#include "lacuna/engine/detail/node.h"

#include <atomic>
#include <queue>

namespace lacuna::detail {
namespace {

std::atomic<uint64_t> node_count{0};

}  // namespace

Node::Node(std::string_view op, SourceLocation called_at, GradientRule&& gradient_rule)
    : name(op), location(called_at), order(node_count++), rule(std::move(gradient_rule)) {}

Saved& Node::save(const Tensor& x) {
  static const Saved& nothing = *new Saved;  // Copying it is faster than clearing.
  return x.defined() ? saved.emplace_back(impl(x), impl(x).storage->version.load()) : saved.emplace_back(nothing);
}

Tensor Node::read(const Saved& item, std::shared_ptr<Storage> recomputed) {
  if (item.tensor.storage == nullptr && recomputed == nullptr) return {};
  Tensor x = TensorAccess::wrap(item.tensor);
  TensorImpl& self = impl(x);
  if (recomputed != nullptr) self.storage = std::move(recomputed);
  self.rewrites_seen = self.storage->rewrites;
  if (item.output >= 0) self.slot = {shared_from_this(), &outputs[item.output]};
  return x;
}

std::vector<Tensor> Node::read_saved() {
  std::vector<Tensor> tensors;
  tensors.reserve(saved.size());
  for (const Saved& item : saved) tensors.push_back(read(item));
  return tensors;
}

void Node::require_intact() const {
  require(!freed, "an earlier walk has freed ", name, ", recorded at ", location,
          "; run the forward pass again, or give that walk {.retain_graph = true}. If that line updates a parameter, "
          "change it in place inside a NoGrad scope instead");
  for (const Saved& item : saved) {
    require(item.tensor.storage == nullptr || item.tensor.storage->version == item.version, name, ", recorded at ",
            location, ", saved a tensor of shape ", item.tensor.shape,
            " that has since been changed in place; change a clone(), or change it after the walk");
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

uint64_t next_node_order() { return node_count; }

std::vector<Node*> nodes_behind(const GradSlot& root, uint64_t earliest) {
  // Taking the latest first, all the users of a node come before it, so its repeats leave the queue together.
  std::priority_queue<std::pair<uint64_t, Node*>> waiting;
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
