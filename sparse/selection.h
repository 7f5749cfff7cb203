#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "lacuna/sparse/pattern.h"
#include "lacuna/tensor/call.h"

namespace lacuna {
namespace detail {
struct SelectionImpl;
}

struct BlockSelectionOptions {
  int block_size = 1;   ///< Block b is the keys from b * block_size up to the next block, or up to the last key.
  int queries = 1;      ///< So many neighbouring queries share each list of blocks.
  bool causal = false;  ///< Leaves out the keys that come after a query's position.
};

/// Which keys each query attends to, for structure that is new at every step. A Pattern is planned once, on the CPU.
/// A selection is planned where attention runs, and a GPU never makes the CPU wait for it.
///
/// Its tensors are i64 or i32, and are copied. They have none of q's leading dimensions, or all of them with 1s that
/// broadcast. Hs divides H, and query head h uses list h / (H / Hs).
class Selection {
 public:
  /// `indices` is [..., Hs, ceil(M / queries), K]. Order does not matter, a repeat counts once, and -1 is padding.
  static Selection blocks(const TensorArg& indices, BlockSelectionOptions options = {});
  /// Query i takes the keys from begins[i] up to, but not including, ends[i], as far as there are any. The two
  /// broadcast to [..., Hs, M].
  static Selection ranges(const TensorArg& begins, const Tensor& ends);

  explicit Selection(std::shared_ptr<const detail::SelectionImpl> impl) : impl_(std::move(impl)) {}
  // Declaring these leaves no move, after which a selection would be empty.
  Selection(const Selection&) = default;
  Selection& operator=(const Selection&) = default;
  ~Selection() = default;

  /// The lists of a selection of blocks, as a new i64 tensor.
  Tensor indices() const;

  const detail::SelectionImpl& impl() const { return *impl_; }

 private:
  std::shared_ptr<const detail::SelectionImpl> impl_;
};

/// The pairs that it stands for, as [..., Hs, rows, columns], with the last query at the last key. It waits for a GPU.
Pattern to_pattern(const Selection& selection, std::int64_t rows, std::int64_t columns);

}  // namespace lacuna
