// Exercise 1, after lessons 1 and 2: write an autograd for single numbers, in about 100 lines and without Lacuna.
//
// Each op makes a node that holds its value, and for each input that input's node and the local derivative. backward()
// gives the result a gradient of 1. Then it visits each node once, after all the nodes that read it, and adds upstream
// times local to the node's inputs.
//
// The last test makes a chain of 300,000 ops. Recursion would overflow the stack there, in backward() and also where
// one shared_ptr frees the next.

#include <cmath>
#include <vector>

#include "examples/exercises/exercises.h"

namespace exercises::autograd {

struct Node {};

Scalar leaf(double value) { to_do("leaf", value); }
double value_of(const Scalar& x) { to_do("value_of", x); }
double grad_of(const Scalar& x) { to_do("grad_of", x); }

Scalar operator+(const Scalar& a, const Scalar& b) { to_do("+", a, b); }
Scalar operator-(const Scalar& a, const Scalar& b) { to_do("-", a, b); }
Scalar operator*(const Scalar& a, const Scalar& b) { to_do("*", a, b); }
Scalar operator/(const Scalar& a, const Scalar& b) { to_do("/", a, b); }

// Write std::exp for the function of a double.
Scalar exp(const Scalar& x) { to_do("exp", x); }
Scalar log(const Scalar& x) { to_do("log", x); }
Scalar tanh(const Scalar& x) { to_do("tanh", x); }
Scalar relu(const Scalar& x) { to_do("relu", x); }

void backward(const Scalar& result) { to_do("backward", result); }

}  // namespace exercises::autograd
