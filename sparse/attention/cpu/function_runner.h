#pragma once

#include <memory>
#include <span>

#include "lacuna/sparse/attention/function/program.h"
#include "lacuna/sparse/attention/kernels/problem.h"

namespace lacuna::detail {

/// Runs a user's function on blocks of one head's pairs. A block's rows are consecutive queries and its columns any
/// keys, or the other way round. Arrays have the problem's dtype. When the runner ends, it has added the gradients that
/// its duty names.
class FunctionRunner {
 public:
  struct Layout {
    bool rows_are_keys;
    int most_rows, most_columns;
  };
  struct Rows {
    int64_t first, count = 1;
    const uint64_t* present = nullptr;  ///< A word for each row, with a bit for each column. Null if all are.
  };

  /// Null if there is no function.
  static std::unique_ptr<FunctionRunner> make(const AttentionProblem& problem, const BoundProgram* function,
                                              const Head& head, Layout layout, Duty duty);
  virtual ~FunctionRunner() = default;

  /// For the blocks that follow. The list must last as long.
  virtual void take_columns(const int32_t* columns, int count) = 0;

  /// Brings some of these lines to the second cache at each step that follows. All at once, they would stall the core.
  virtual void fetch_meanwhile(std::span<const void* const> lines) = 0;

  virtual void find_scores(Rows rows, const void* given, void* scores) = 0;
  /// After find_scores() into another array, turns the gradients of its results into those of what it was given.
  virtual void differentiate_scores(Rows rows, const void* given, void* gradients) = 0;

  /// Of one row's vector with each column's.
  virtual void find_products(int64_t row, const void* own, const void* const* others, void* products) = 0;
  /// After that, returns the gradient [columns, padded width] of the query (0) or of the key (1).
  virtual const void* product_gradient(int which) = 0;
  /// Comes first, with the gradients of the products.
  virtual void differentiate_products(const void* gradients) = 0;
};

}  // namespace lacuna::detail
