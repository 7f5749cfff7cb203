#pragma once

#include <functional>
#include <unordered_set>

#include "lacuna/ops/detail/fusing.h"
#include "lacuna/sparse/attention/function/builder.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna::detail {

/// Turns the ops of a function of one pair into steps. The function is given symbols: tensors of one element, or of one
/// for each channel, that stand for a step and never get memory. Ops on other tensors run as usual.
class PairTracer final : public OpTracer {
 public:
  /// A tensor that the function reads, and the symbol for what it finds there.
  struct Read {
    Tensor table, symbol;
    std::vector<int> indices;  ///< Steps. There are none if it is used whole.
  };

  /// The coordinates are the first steps.
  static constexpr int kQueryStep = kQueryAxis;

  PairTracer(const char* name, int64_t channels, Device device);

  /// Calls the function with this thread's ops traced.
  void run(const std::function<void()>& function);

  /// A leaf of the tape if it is differentiable.
  Tensor symbol(int step, const Shape& shape, DType dtype, bool is_differentiable = false);
  /// x itself if it is a symbol.
  Tensor symbol_for(const Tensor& x);
  int step_of(const Tensor& x);
  /// Makes the nodes behind a symbol, from `first` on, depend on symbols in place of the tensors that they were given.
  void cut_off(const Tensor& result, uint64_t first);

  bool is_listening() const override { return true; }
  void before_access(const Tensor& x) override { outer_->before_access(x); }
  Tensor add(const Tensor& a, const Tensor& b, DType dtype) override;
  Tensor apply(Formula formula, std::initializer_list<Operand> operands, DType in, const Shape& shape,
               TensorOptions result) override;
  Tensor convert(const Tensor& x, DType dtype) override;
  Tensor reduce(Combine how, const Tensor& x, DimSet dims, const Shape& shape) override;
  Tensor join(const std::vector<Tensor>& pieces, int dim, int64_t begin, const Shape& shape) override;
  Tensor look_up(const char* op, const Tensor& table, int dim, const Tensor& index) override;
  Tensor take(const Tensor& x, const std::vector<Tensor>& indices) override;

  ProgramBuilder steps;
  std::vector<Read> reads;
  bool computes_with_query = false;  ///< Whether at.query has been given to any op but take().

 private:
  bool is_symbol(const Tensor& x) const;
  void require_one_pair(const Shape& shape) const;
  Tensor add_read(const Tensor& table, const std::vector<int>& indices);
  PairRead addressed(const Shape& shape, const std::vector<int>& indices);

  const char* name_;
  Device device_;
  uint64_t id_;
  OpTracer* outer_ = nullptr;
  std::unordered_set<const GradSlot*> leaves_;
};

}  // namespace lacuna::detail
