#include "lacuna/tensor/random.h"

#include <algorithm>

#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/rerun.h"
#include "lacuna/tensor/detail/tensor_kernels.h"
#include "lacuna/tensor/detail/trial.h"

namespace lacuna {
namespace {

using detail::Distribution;
using detail::require;

Tensor sample(const Shape& shape, TensorOptions options, Generator& generator, Distribution distribution) {
  const bool whole = distribution.kind == Distribution::Kind::integer;
  require(whole || is_floating_point(options.dtype), "the dtype must be floating-point, not ", options.dtype);
  const Tensor out = empty(shape, {whole ? DType::i64 : detail::compute_dtype(options.dtype), options.device});
  distribution.stream = detail::RandomStream::draw(generator, options.device);
  if (out.numel() > 0) detail::kernels<detail::TensorKernels>(options.device).sample(out, distribution);
  return detail::packed(out, options);
}

}  // namespace

Generator& Generator::operator=(const Generator& other) {
  detail::require_no_capture("seeding a generator");
  if (this == &other || is_recomputing()) return *this;  // A rerun repeats the first call's draws.
  detail::Trial::keep(*this);
  seed_ = other.seed();
  draws_ = other.draws();
  return *this;
}

Generator::~Generator() {
  detail::Trial::forget(this);
  if (detail::Capture* capture = detail::current_capture()) std::ranges::replace(capture->generators, this, nullptr);
}

namespace detail {
namespace {

thread_local RandomReplay* current_replay = nullptr;

}  // namespace

RandomStream RandomStream::fresh(Generator& generator) {
  Trial::keep(generator);
  return {split_mix(split_mix(generator.seed(), 0), generator.draws_++)};
}

RandomStream RandomStream::draw(Generator& generator, Device device) {
  if (device.is_cpu()) require_no_capture("drawing random numbers on the CPU");
  if (current_replay != nullptr) return current_replay->draw(generator, device);
  Capture* capture = current_capture();
  if (capture == nullptr) return fresh(generator);
  require(std::ssize(capture->generators) < Capture::kMostDraws, "a CapturedStep holds at most ", Capture::kMostDraws,
          " random ops");
  capture->generators.push_back(&generator);
  return {.key_on_gpu = elements<uint64_t>(capture->keys) + capture->generators.size() - 1};
}

RandomReplay::RandomReplay(std::vector<RandomStream>& log)
    : log_(log), outer_(current_replay), innermost_(current_replay, this) {}

RandomStream RandomReplay::draw(Generator& generator, Device device) {
  if (next_ == log_.size()) {
    const Override outside(current_replay, outer_);
    log_.push_back(RandomStream::draw(generator, device));
  }
  return log_[next_++];
}

}  // namespace detail

Generator& default_generator() {
  static Generator generator;
  return generator;
}

void manual_seed(uint64_t seed) { default_generator() = Generator(seed); }

Tensor rand(const Shape& shape, Generator& generator, TensorOptions options) {
  const OpScope scope("rand");
  return sample(shape, options, generator,
                {.kind = Distribution::Kind::uniform, .stream = {}, .digits = detail::mantissa_digits(options.dtype)});
}

Tensor randn(const Shape& shape, Generator& generator, TensorOptions options) {
  const OpScope scope("randn");
  return sample(shape, options, generator, {.kind = Distribution::Kind::normal, .stream = {}});
}

Tensor randint(int64_t low, int64_t high, const Shape& shape, Generator& generator, TensorOptions options) {
  const OpScope scope("randint");
  require(low < high, "low must be below high, but they are ", low, " and ", high);
  mark_numbers({static_cast<double>(low), static_cast<double>(high)});
  detail::require_whole_numbers(low, high - 1, 1, options.dtype);
  const uint64_t count = static_cast<uint64_t>(high) - static_cast<uint64_t>(low);
  return sample(shape, options, generator,
                {.kind = Distribution::Kind::integer, .stream = {}, .low = low, .count = count});
}

Tensor rand(const Shape& shape, TensorOptions options) { return rand(shape, default_generator(), options); }
Tensor randn(const Shape& shape, TensorOptions options) { return randn(shape, default_generator(), options); }
Tensor randint(int64_t low, int64_t high, const Shape& shape, TensorOptions options) {
  return randint(low, high, shape, default_generator(), options);
}

Tensor rand_like(const Tensor& x) { return rand(x.shape(), x.options()); }
Tensor randn_like(const Tensor& x) { return randn(x.shape(), x.options()); }

}  // namespace lacuna
