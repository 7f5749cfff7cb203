#pragma once

#include <list>

#include "lacuna/sparse/attention/call.h"
#include "lacuna/sparse/attention/function/program.h"
#include "lacuna/sparse/attention/kernels/problem.h"

namespace lacuna::detail {

/// Whether the score function learns a tensor that it reads once for a whole row, column or head.
bool score_learns_by_row(const AttentionCall& call);

/// Lays out what a call's functions read, and in backward the memory in which kernels add up the gradients of that.
class FunctionTables {
 public:
  /// Points the problem at them.
  FunctionTables(AttentionProblem& problem, const AttentionCall& call, const AttentionInputs& inputs, bool is_backward);

  /// Once the kernels have run. A GPU reports its own at the next synchronisation.
  void require_good_indices() const;
  std::vector<Tensor> gradients(const std::vector<Tensor>& wanted) const;

 private:
  struct Table {
    PairRead read;
    Tensor data, sums = {};
  };

  BoundProgram::Table bind(const PairRead& read, const Tensor& tensor, int64_t channels, bool is_backward);
  static Tensor total_of_rows(const Table& table);

  const AttentionProblem& p_;
  std::list<BoundProgram> programs_;
  std::vector<Table> tables_;
};

}  // namespace lacuna::detail
