#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "lacuna/ops/index.h"
#include "lacuna/tensor/detail/sparse_gradient.h"

namespace lacuna::detail {

/// The same sum, in rows of which no two share an index, unless they are zeros. It does not wait for a GPU, so there
/// the result is as long as what it is given, or as the table. There must be a row.
TableRows merged(const TableRows& rows, int64_t table_rows);

/// The gradient of a table, as the rows that are added to zeros.
class RowGradient final : public SparseGradient {
 public:
  /// Copies the rows, whose indices may repeat.
  static Tensor make(const Shape& table, const TableRows& rows);
  static RowGradient* of(const Tensor& x) { return static_cast<RowGradient*>(SparseGradient::of(x)); }

  using SparseGradient::SparseGradient;

  /// Merged and contiguous, and writing to the values changes the gradient. Once the table has been written out, anyone
  /// may have changed any row, so the values are that table and the indices are undefined.
  TableRows rows();

  Storage& memory() override;
  Tensor copy() override;
  void absorb(SparseGradient& other) override;

 private:
  struct State {
    std::vector<TableRows> parts;  ///< Never empty. Undefined indices stand for all the rows.
    bool is_merged = false, is_written_out = false;
  };

  static Tensor holding(const Shape& table, TableRows rows);
  /// Comes before each use of the state.
  std::unique_lock<std::recursive_mutex> enter();

  std::recursive_mutex mutex_;
  State state_;
  Tensor table_;
  /// A replay of the CapturedStep that made it writes only what the step did, so the state goes back to that.
  bool is_from_a_graph_ = false;
  std::optional<State> after_graph_;
};

}  // namespace lacuna::detail
