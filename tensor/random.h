#pragma once

#include <atomic>
#include <cstdint>

#include "lacuna/tensor/tensor.h"

namespace lacuna {
namespace detail {
struct RandomStream;
}

/// A source of random tensors. Its whole state is a seed and the number of ops that have drawn from it, and one state
/// gives the same uniforms, integers and dropout masks on every device. Threads may draw from one at once.
class Generator {
 public:
  explicit Generator(std::uint64_t seed = 0, std::uint64_t draws = 0) : seed_(seed), draws_(draws) {}
  Generator(const Generator& other) : Generator(other.seed(), other.draws()) {}
  Generator& operator=(const Generator& other);
  ~Generator();

  std::uint64_t seed() const { return seed_; }
  std::uint64_t draws() const { return draws_; }

 private:
  friend struct detail::RandomStream;

  std::atomic<std::uint64_t> seed_;
  std::atomic<std::uint64_t> draws_;
};

/// What dropout, the modules' initial weights and the functions below draw from. It starts with seed 0.
Generator& default_generator();
void manual_seed(std::uint64_t seed);

/// Uniform on [0, 1).
Tensor rand(const Shape& shape, TensorOptions options = {});
Tensor rand(const Shape& shape, Generator& generator, TensorOptions options = {});
/// Standard normal.
Tensor randn(const Shape& shape, TensorOptions options = {});
Tensor randn(const Shape& shape, Generator& generator, TensorOptions options = {});
/// Whole numbers from low to high - 1.
Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, TensorOptions options = DType::i64);
Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, Generator& generator,
               TensorOptions options = DType::i64);

Tensor rand_like(const Tensor& x);
Tensor randn_like(const Tensor& x);

}  // namespace lacuna
