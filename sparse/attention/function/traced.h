#pragma once

#include <memory>
#include <mutex>
#include <span>

#include "lacuna/sparse/attention.h"
#include "lacuna/sparse/attention/function/tracer.h"

namespace lacuna::detail {

/// A user's score or product function, which is called once. The tape's own rules give its gradients.
class TracedFunction : public std::enable_shared_from_this<TracedFunction> {
 public:
  using Function = std::function<Tensor(const std::vector<Tensor>& inputs, const AttentionPair& at)>;

  struct Setting {
    const char* name;
    TensorOptions options;         ///< Of its inputs and its result.
    std::array<int64_t, 4> sizes;  ///< By Axis.
    int64_t channels;
    int64_t query_offset;
    bool are_distances_known;  ///< Whether the queries' numbers can be compared with those of the keys.
  };

  /// It appends the tensors that the function reads to `tables`, and keeps none of them.
  TracedFunction(const Setting& setting, const Function& function, std::vector<Tensor>& tables);

  const PairProgram& program() const { return program_; }

  /// Its own among all those tables.
  template <class List>
  auto own(List& tables) const {
    return std::span(tables).subspan(first_table_, program_.reads.size());
  }

  /// Its values [E] for a list of pairs, in recorded ops. The coordinates are [E], and the inputs [E, 1] or [E, D].
  Tensor on_pairs(const AttentionPair& at, std::vector<Tensor> inputs, const std::vector<Tensor>& tables);

 private:
  void require_rows_alone(const Setting& setting) const;
  void differentiate();
  std::vector<Tensor> evaluate(const std::vector<int>& results, const std::vector<Tensor>& symbols,
                               const std::vector<Tensor>& values);
  std::vector<Tensor> call(const std::vector<Tensor>& results, const std::vector<Tensor>& symbols,
                           const std::vector<Tensor>& values);

  PairTracer tracer_;
  std::vector<Tensor> coordinates_, inputs_;
  Tensor result_;
  std::size_t first_table_;
  PairProgram program_;
  std::recursive_mutex mutex_;  ///< Each higher derivative adds to the tracer's steps.
  int upstreams_ = 0;
};

}  // namespace lacuna::detail
