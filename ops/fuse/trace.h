#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "lacuna/engine/detail/thread_modes.h"
#include "lacuna/ops/fuse/value.h"
#include "lacuna/tensor/detail/capture.h"

namespace lacuna::detail::fusion {

/// While it lives, it turns this thread's ops into values.
class Trace final : public OpTracer {
 public:
  Trace() : outer_(std::exchange(current_tracer(), this)) {}
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace() override { current_tracer() = outer_; }

  /// Calls the function. If that throws, the tensors that it has let out still get their values.
  void run(const std::function<void()>& function);
  /// The values that tensors stand for and that have not been computed.
  std::vector<ValuePtr> pending() const;

  bool is_listening() const override;
  void before_access(const Tensor& x) override;
  Tensor add(const Tensor& a, const Tensor& b, DType dtype) override;
  Tensor apply(Formula formula, std::initializer_list<Operand> operands, DType in, const Shape& shape,
               TensorOptions result) override;
  Tensor convert(const Tensor& x, DType dtype) override;
  Tensor reduce(Combine how, const Tensor& x, DimSet dims, const Shape& shape) override;
  Tensor join(const std::vector<Tensor>& pieces, int dim, int64_t begin, const Shape& shape) override;
  Tensor look_up(const char* op, const Tensor& table, int dim, const Tensor& index) override;

 private:
  Tensor note(Value&& noted, const Shape& shape);

  Tracer* const outer_;
  const CheckpointRun* const checkpoint_ = thread_modes().checkpoint;
  const Capture* const capture_ = current_capture();
  std::vector<std::weak_ptr<Value>> values_;
};

}  // namespace lacuna::detail::fusion
