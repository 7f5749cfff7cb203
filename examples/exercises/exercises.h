#pragma once

#include <lacuna/lacuna.h>

#include <limits>
#include <memory>
#include <stdexcept>
#include <string>

// What the tests call. Leave this file as it is.

namespace exercises {

using namespace lacuna;

/// Stands where your code goes. Its arguments are what that code will need.
template <class... Needed>
[[noreturn]] void to_do(const char* what, const Needed&... /*needed*/) {
  throw std::logic_error(std::string(what) + " is not written yet");
}

namespace autograd {

struct Node;

/// A number that remembers how it was computed. Copies share one node.
struct Scalar {
  std::shared_ptr<Node> node;
};

Scalar leaf(double value);
double value_of(const Scalar& x);
/// The slope in x of the result that backward() was given; 0 before that.
double grad_of(const Scalar& x);

Scalar operator+(const Scalar& a, const Scalar& b);
Scalar operator-(const Scalar& a, const Scalar& b);
Scalar operator*(const Scalar& a, const Scalar& b);
Scalar operator/(const Scalar& a, const Scalar& b);
Scalar exp(const Scalar& x);
Scalar log(const Scalar& x);
Scalar tanh(const Scalar& x);
Scalar relu(const Scalar& x);

/// The tests call it once for each graph.
void backward(const Scalar& result);

}  // namespace autograd

namespace rules {

Tensor logistic(const Tensor& x);
/// [rows, width] times [width].
Tensor scale_columns(const Tensor& x, const Tensor& gains);
/// [m, k] times [k, n].
Tensor product(const Tensor& a, const Tensor& b);
/// The rows of table [count, width] that ids [n] name.
Tensor look_up(const Tensor& table, const Tensor& ids);
/// The mean cross-entropy of logits [rows, classes], given the right classes [rows].
Tensor surprise(const Tensor& logits, const Tensor& targets);
/// Each row of x [rows, width], divided by its root mean square.
Tensor unit_rows(const Tensor& x);

}  // namespace rules

namespace bugs {

/// Two linear layers with a relu between them, from 4 features to 3 classes.
struct Classifier : nn::Module {
  Classifier();
  Tensor operator()(const Tensor& x) const;

  nn::Linear hidden{4, 16}, head{16, 3};
};

/// One step of training on a batch.
void train_step(const nn::Linear& model, nn::Optimizer& optimizer, const Tensor& x, const Tensor& target);

/// Adds to x [batch, width] a small correction from each of many layers in turn.
Tensor refine(const nn::ModuleList<nn::Linear>& layers, Tensor x);

/// Causal attention with two heads on x [batch, tokens, width]. The layer gives the queries, keys and values.
Tensor self_attend(const nn::Linear& qkv, const Tensor& x);

/// Gives each token of x [batch, tokens, width] a mean of 0 and a variance of 1, and adds the token before it.
Tensor normalise_and_shift(const Tensor& x);

/// softplus(x W) times swish(x W), with rules of their own.
Tensor gate(const Tensor& x, const Tensor& weight);

}  // namespace bugs

namespace online {

/// All that is kept of some pairs of a score and a value.
struct Summary {
  double largest = -std::numeric_limits<double>::infinity();  ///< Of the scores.
  double total = 0;                                           ///< The sum of exp(score - largest).
  double weighted = 0;                                        ///< The sum of exp(score - largest) * value.
};

Summary add(const Summary& so_far, double score, double value);
/// The summary of the pairs of both.
Summary merge(const Summary& a, const Summary& b);
/// The values' mean, weighted by the softmax of the scores. It is 0 if no score is above minus infinity.
double mean_of(const Summary& summary);
double log_sum_exp(const Summary& summary);

}  // namespace online

/// What attention(q, k, v, pattern) gives for float64 q [m, d], k [n, d] and v [n, e] on the CPU, as one op.
Tensor sparse_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Pattern& pattern);

}  // namespace exercises
