#include "lacuna/sparse/block_pattern.h"

#include <ostream>

#include "lacuna/sparse/pattern/tile_layout.h"
#include "lacuna/sparse/patterns.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna {

using namespace detail;

namespace {

void require_block_size(int block_size) { require(block_size > 0, "block_size must be positive, not ", block_size); }

Pattern checked_layout(const Pattern& pattern, int block_size) {
  const OpScope scope("BlockPattern");
  require_block_size(block_size);
  return tile_layout(pattern.impl(), block_size);
}

Pattern full_tiles(const Pattern& layout, int block_size) {
  require_block_size(block_size);
  const PatternImpl& tiles = layout.impl();
  const RunRows& tile_rows = tiles.runs();
  if (block_size == 1) return layout;
  int64_t stretches = 0;
  for (const Run run : tile_rows.runs()) stretches += run.step == 1 ? 1 : run.count;
  require_memory(Device::cpu(), stretches, block_size * int64_t{sizeof(Run)});
  const auto fill = [&](RunRows& runs, int64_t row) {
    if (row % block_size != 0) return runs.repeat_row();
    if (row == 0) runs.reserve(stretches * block_size);
    for (const Run run : tile_rows[row / block_size]) {
      const int64_t together = run.step == 1 ? run.count : 1;
      for (int64_t i = 0; i < run.count; i += together)
        runs.add(Run::of(run.at(i) * block_size, together * block_size));
    }
  };
  const Shape shape = concatenated(leading(tiles.shape, 2), {tiles.height * block_size, tiles.width * block_size});
  return pattern_by_rows(shape, fill, tiles.device);
}

}  // namespace

BlockPattern::BlockPattern(const Pattern& pattern, int block_size)
    : pattern_(pattern), layout_(checked_layout(pattern, block_size)), block_size_(block_size) {}

BlockPattern BlockPattern::from_layout(const Tensor& layout, int block_size) {
  const OpScope scope("BlockPattern::from_layout");
  return from_layout(Pattern::from_dense(layout), block_size);
}

BlockPattern BlockPattern::from_layout(const Pattern& layout, int block_size) {
  return from_layout(BlockLayout{layout}, block_size);
}

BlockPattern BlockPattern::from_layout(const BlockLayout& layout, int block_size) {
  const OpScope scope("BlockPattern::from_layout");
  const Pattern pairs = full_tiles(layout.blocks, block_size);
  const Shape shape = pairs.shape();
  return {layout.causal ? pairs & patterns::rectangular::causal(shape[-2], shape[-1]) : pairs, block_size};
}

BlockPattern transpose(const BlockPattern& pattern) { return {transpose(pattern.pattern()), pattern.block_size()}; }

std::ostream& operator<<(std::ostream& stream, const BlockPattern& pattern) {
  return stream << "Block" << pattern.pattern() << " in " << pattern.tile_count() << " tiles of "
                << pattern.block_size();
}

}  // namespace lacuna
