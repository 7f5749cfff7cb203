#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <vector>

#include "examples/exercises/exercises.h"

namespace exercises::autograd {

struct Input {
  std::shared_ptr<Node> node;
  double local;  ///< The derivative of the op's result in this input.
};

struct Node {
  /// Takes over the inputs of each node that is about to go, so that no destructor calls a long chain of others.
  ~Node() {
    while (!inputs.empty()) {
      const std::shared_ptr<Node> last = std::move(inputs.back().node);
      inputs.pop_back();
      if (last.use_count() > 1) continue;
      std::ranges::move(last->inputs, std::back_inserter(inputs));
      last->inputs.clear();
    }
  }

  double value = 0, grad = 0;
  std::vector<Input> inputs;
};

namespace {

Scalar op(double value, std::vector<Input> inputs) {
  const auto node = std::make_shared<Node>();
  node->value = value;
  node->inputs = std::move(inputs);
  return {node};
}

/// For each node behind the result, how many times an op reads it.
std::unordered_map<Node*, int> count_readers(Node* result) {
  std::unordered_map<Node*, int> readers;
  for (std::vector<Node*> unseen{result}; !unseen.empty();) {
    const Node* node = unseen.back();
    unseen.pop_back();
    for (const Input& input : node->inputs) {
      if (++readers[input.node.get()] == 1) unseen.push_back(input.node.get());
    }
  }
  return readers;
}

}  // namespace

Scalar leaf(double value) { return op(value, {}); }
double value_of(const Scalar& x) { return x.node->value; }
double grad_of(const Scalar& x) { return x.node->grad; }

Scalar operator+(const Scalar& a, const Scalar& b) { return op(value_of(a) + value_of(b), {{a.node, 1}, {b.node, 1}}); }

Scalar operator-(const Scalar& a, const Scalar& b) {
  return op(value_of(a) - value_of(b), {{a.node, 1}, {b.node, -1}});
}

Scalar operator*(const Scalar& a, const Scalar& b) {
  return op(value_of(a) * value_of(b), {{a.node, value_of(b)}, {b.node, value_of(a)}});
}

Scalar operator/(const Scalar& a, const Scalar& b) {
  const double quotient = value_of(a) / value_of(b);
  return op(quotient, {{a.node, 1 / value_of(b)}, {b.node, -quotient / value_of(b)}});
}

Scalar exp(const Scalar& x) {
  const double y = std::exp(value_of(x));
  return op(y, {{x.node, y}});
}

Scalar log(const Scalar& x) { return op(std::log(value_of(x)), {{x.node, 1 / value_of(x)}}); }

Scalar tanh(const Scalar& x) {
  const double y = std::tanh(value_of(x));
  return op(y, {{x.node, 1 - y * y}});
}

Scalar relu(const Scalar& x) { return op(std::max(value_of(x), 0.0), {{x.node, value_of(x) > 0 ? 1.0 : 0.0}}); }

void backward(const Scalar& result) {
  std::unordered_map<Node*, int> readers_left = count_readers(result.node.get());
  result.node->grad = 1;
  for (std::vector<Node*> complete{result.node.get()}; !complete.empty();) {
    const Node* node = complete.back();
    complete.pop_back();
    for (const auto& [input, local] : node->inputs) {
      input->grad += node->grad * local;
      if (--readers_left[input.get()] == 0) complete.push_back(input.get());
    }
  }
}

}  // namespace exercises::autograd
