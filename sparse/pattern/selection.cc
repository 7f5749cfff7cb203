#include "lacuna/sparse/selection.h"

#include "lacuna/sparse/pattern/pattern_impl.h"
#include "lacuna/sparse/pattern/selection_impl.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

Selection Selection::blocks(const TensorArg& indices, BlockSelectionOptions options) {
  const OpScope scope("Selection::blocks", indices);
  require_index(indices, "indices");
  require(indices.dim() >= 2, "indices must be [..., lists, K], not ", indices.shape());
  require(options.block_size > 0 && options.queries > 0, "block_size and queries must be at least 1, but they are ",
          options.block_size, " and ", options.queries);
  return Selection(
      std::make_shared<SelectionImpl>(SelectionImpl{cloned(indices, {DType::i64, indices.device()}), options, false}));
}

Selection Selection::ranges(const TensorArg& begins, const Tensor& ends) {
  const OpScope scope("Selection::ranges", begins);
  require_index(begins, "begins");
  require_index(ends, "ends");
  require_same_device(begins, "begins", ends, "ends");
  const Shape shape = broadcast_shapes(begins.shape(), ends.shape());
  require(!shape.empty(), "begins and ends must broadcast to [..., M], but both are scalars");
  const Tensor both = empty(concatenated(shape, 2), {DType::i64, begins.device()});
  copy(narrowed(both, -1, 0, 1), reshaped(begins, concatenated(begins.shape(), 1)));
  copy(narrowed(both, -1, 1, 1), reshaped(ends, concatenated(ends.shape(), 1)));
  return Selection(std::make_shared<SelectionImpl>(SelectionImpl{both, {}, true}));
}

Tensor Selection::indices() const {
  const OpScope scope("Selection::indices");
  require(!impl_->is_ranges, "this selection is made of ranges, not of blocks");
  return cloned(impl_->given);
}

Pattern to_pattern(const Selection& selection, int64_t rows, int64_t columns) {
  const OpScope scope("to_pattern");
  return selected_pattern(selection, rows, columns, columns - rows, 1);
}

namespace detail {

Shape SelectionImpl::matrices() const { return leading(given.shape(), 2); }

Selected SelectionImpl::selected(int64_t rows, int64_t columns, int64_t query_offset) const {
  checked_pattern_shape({rows, columns});
  require(keys.value_or(columns) == columns, "the selection was chosen among ", keys.value_or(0),
          " keys, but there are ", columns, "; in decoding, the keys and an indexer's cache must hold the same tokens");
  const int64_t lists = ceil_div(rows, options.queries), block_count = ceil_div(columns, options.block_size);
  require(given.size(-2) == lists, "the selection has ", given.size(-2), is_ranges ? " ranges" : " lists of blocks",
          ", but ", rows, " queries call for ", lists);
  const auto* values = elements<int64_t>(given);
  for (int64_t i = 0, count = is_ranges || !given.device().is_cpu() ? 0 : given.numel(); i < count; ++i) {
    if (values[i] < -1 || values[i] >= block_count) {
      fail("index ", values[i], " is out of range: ", columns, " keys make ", block_count, " blocks of ",
           options.block_size, ", and padding is -1");
    }
  }
  // Plans follow these sizes, and one beyond the whole side means no more than one just beyond it.
  const auto within = [](int size, int64_t side) {
    return static_cast<int>(std::min<int64_t>(size, side / 128 * 128 + 128));
  };
  return {.given = values,
          .matrices = matrices().numel(),
          .rows = rows,
          .columns = columns,
          .query_offset = query_offset,
          .lists = lists,
          .listed = given.size(-1),
          .block_count = block_count,
          .block_size = within(options.block_size, columns),
          .queries = within(options.queries, rows),
          .is_ranges = is_ranges,
          .is_causal = options.causal};
}

Selection moved_to(const Selection& selection, Device device) {
  if (selection.impl().given.device() == device) return selection;
  const auto moved = std::make_shared<SelectionImpl>(selection.impl());
  moved->given = cloned(moved->given, {DType::i64, device});
  return Selection(moved);
}

Pattern selected_pattern(const Selection& selection, int64_t rows, int64_t columns, int64_t query_offset,
                         int64_t heads) {
  const Selection on_host = moved_to(selection, Device::cpu());
  const Selected selected = on_host.impl().selected(rows, columns, query_offset);
  Shape shape = on_host.impl().matrices();
  const int64_t copies = shape.empty() || shape[-1] <= 1 ? 1 : std::max<int64_t>(heads / shape[-1], 1);
  if (copies > 1) shape[-1] = heads;
  std::vector<int64_t> blocks;  // Of the current list: in order, and without padding or repeats.
  const auto fill = [&](RunRows& runs, int64_t row) {
    const int64_t matrix = row / rows / copies, query = row % rows, size = selected.block_size;
    const auto [begin, end] = selected.range(matrix, query);
    if (selected.is_ranges) return runs.add(Run::of(begin, end - begin));
    if (query % selected.queries == 0) {
      const int64_t* list = selected.given + (matrix * selected.lists + query / selected.queries) * selected.listed;
      blocks.assign(list, list + selected.listed);
      std::erase(blocks, -1);
      std::ranges::sort(blocks);
      blocks.erase(std::ranges::unique(blocks).begin(), blocks.end());
    }
    for (const int64_t block : blocks) runs.add(Run::of(block * size, std::min(size, end - block * size)));
  };
  return pattern_by_rows(concatenated(shape, {rows, columns}), fill, selection.impl().given.device());
}

}  // namespace detail
}  // namespace lacuna
