#include "lacuna/sparse/plan/plans.h"

#include <algorithm>

#include "lacuna/sparse/pattern/segments.h"

namespace lacuna::detail {
namespace {

struct RowPlan {
  RowLists lists;
  std::vector<Tensor> memory;

  template <class T>
  const T* keep(const Tensor& array) {
    return elements<T>(memory.emplace_back(array));
  }

  void use_runs(const RunRows& runs, Device device) {
    lists.offsets = keep<int64_t>(packed(entry_offsets(runs), {DType::i64, device}));
    lists.run_offsets = keep<int64_t>(upload(runs.offsets(), DType::i64, device));
    lists.runs = keep<Run>(upload(runs.runs(), DType::i32, device));
  }

  void use_columns(const Csr& csr, const Tensor& entries) {
    lists.offsets = keep<int64_t>(csr.offsets);
    lists.columns = keep<int32_t>(csr.columns);
    lists.entries = keep<int64_t>(entries);
  }

  /// Pieces are long enough to be few: their partial results take no more memory than the output, or than kFewRows
  /// rows of it. Fewer rows than that are cut even if all are alike, since they could not fill the GPU.
  void cut_long_rows(int64_t nnz, Device device) {
    constexpr int64_t kShortestPiece = 256, kLongPiece = 2048, kFewRows = 4096;
    const int64_t rows = memory.front().numel() - 1;
    lists.piece_length = std::clamp(4 * ceil_div(nnz, rows), kShortestPiece,
                                    std::max(kLongPiece, 4 * ceil_div(nnz, std::max(rows, kFewRows))));
    const Segments cut(device, rows, [&](const Tensor& counts) {
      for_items(device, rows, steps::CountPieces{lists.offsets, lists.piece_length, elements<int64_t>(counts)});
    });
    const Tensor pieces = empty({cut.total, 2}, {DType::i64, device});
    cut.for_positions(steps::ListPieces{lists.piece_length, elements<int64_t>(pieces)});
    lists.piece_count = cut.total;
    lists.pieces = keep<Piece>(pieces);
  }
};

}  // namespace

const RowLists& row_lists(const PatternImpl& pattern, Along along, bool numbered, Device device) {
  const bool as_runs = pattern.is_structured() && !numbered;
  const auto build = [&] {
    RowPlan plan;
    plan.lists.entry_count = pattern.nnz;
    if (as_runs && along == Along::rows) {
      plan.use_runs(pattern.runs(), device);
    } else if (as_runs) {
      plan.use_runs(transposed_runs(pattern.runs(), pattern.matrices, pattern.height, pattern.width), device);
    } else if (along == Along::rows) {
      plan.use_columns(pattern.csr(device), {});
    } else {
      const TransposedCsr& turned = transposed_csr(pattern, device);
      plan.use_columns(turned.csr, turned.entries);
    }
    if (device.is_cuda() && pattern.nnz > 0) plan.cut_long_rows(pattern.nnz, device);
    return plan;
  };
  return pattern.plan(device, 2 * static_cast<int>(along) + (as_runs ? 1 : 0), build).lists;
}

}  // namespace lacuna::detail
