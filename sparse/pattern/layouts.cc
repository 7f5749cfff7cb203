#include "lacuna/sparse/layouts.h"

#include <algorithm>
#include <set>

#include "lacuna/sparse/pattern/pattern_impl.h"
#include "lacuna/sparse/patterns.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/random_stream.h"

namespace lacuna::layouts {

using namespace detail;

namespace {

/// Squares along the diagonal; the last size repeats.
Pattern groups(int64_t blocks, const std::vector<int64_t>& sizes) {
  require(!sizes.empty() && std::ranges::min(sizes) > 0, "the local groups need positive sizes");
  std::vector<int64_t> lengths;
  for (int64_t left = blocks; left > 0; left -= lengths.back())
    lengths.push_back(std::min(left, sizes[std::min(lengths.size(), sizes.size() - 1)]));
  return patterns::documents(lengths);
}

Pattern band(int64_t blocks, int64_t window) {
  require(window > 0, "window must be positive, not ", window);
  return patterns::window(blocks, window / 2);
}

/// Full columns, and with `horizontal` full rows too. Ranges are cut off at the last block.
Pattern stripes(int64_t blocks, std::vector<Range> ranges, bool horizontal) {
  std::ranges::sort(ranges, {}, &Range::begin);
  RunRows columns(1);
  int64_t done = 0;
  for (const auto [begin, end] : ranges) {
    require(begin >= 0 && begin <= end, "the global blocks cannot run from ", begin, " to ", end);
    columns.add(Run::of(0, blocks).within(std::max(begin, done), std::min(end, blocks)));
    done = std::max(done, end);
  }
  return striped_pattern(blocks, columns.runs(), horizontal);
}

/// `count` distinct blocks in each row, or as many as it may attend to, by Floyd's algorithm.
Pattern scattered(int64_t blocks, int64_t count, bool causal, Generator& generator) {
  require(count >= 0, "random must not be negative, but is ", count);
  const RandomStream stream = count > 0 ? RandomStream::draw(generator) : RandomStream();
  return sized_pattern_by_rows({blocks, blocks}, [&](RunRows& runs, int64_t row) {
    const int64_t available = causal ? row + 1 : blocks;
    std::set<int64_t> chosen;
    for (int64_t last = std::max<int64_t>(available - count, 0); last < available; ++last) {
      if (!chosen.insert(static_cast<int64_t>(stream.bits(row * blocks + last) % (last + 1))).second)
        chosen.insert(last);
    }
    for (const int64_t column : chosen) runs.add(Run::of(column, 1));
  });
}

template <class ForHead>
BlockLayout layout(int64_t blocks, int64_t heads, bool causal, const ForHead& for_head) {
  require_memory(Device::cpu(), checked_pattern_shape({heads, blocks, blocks}) + heads, sizeof(PatternImpl));
  const auto one = [&](int64_t head) { return causal ? for_head(head) & patterns::causal(blocks) : for_head(head); };
  if (heads == 0) return {one(0), causal};
  std::vector<Pattern> layers;
  layers.reserve(heads);
  for (int64_t head = 0; head < heads; ++head) layers.push_back(one(head));
  return {patterns::stack(layers), causal};
}

void require_direction(bool horizontal, bool causal) {
  require(!horizontal || !causal, "a layout cannot be both horizontal and causal");
}

}  // namespace

BlockLayout fixed(int64_t blocks, const FixedOptions& options) {
  const OpScope scope("layouts::fixed");
  const int64_t local = options.local, global = options.global;
  require(global > 0 && local > 0 && local <= INT32_MAX && local % global == 0, "global is ", global,
          ", which does not divide local, ", local);
  require(options.variants > 0 && options.variants <= std::min(local / global, std::max<int64_t>(options.heads, 1)),
          "variants is ", options.variants, ", but must be from 1 to local / global, and at most the heads");
  require_direction(options.horizontal, options.causal);
  return layout(blocks, options.heads, options.causal, [&](int64_t head) {
    std::vector<Range> ranges;
    for (int64_t group = 0; group < blocks; group += local) {
      const int64_t begin =
          std::max<int64_t>(0, std::min(group + local - (1 + head % options.variants) * global, blocks - global));
      ranges.push_back({begin, begin + global});
    }
    return groups(blocks, {local}) | stripes(blocks, ranges, options.horizontal);
  });
}

BlockLayout variable(int64_t blocks, const VariableOptions& options, Generator& generator) {
  const OpScope scope("layouts::variable");
  require_direction(options.horizontal, options.causal);
  return layout(blocks, options.heads, options.causal, [&](int64_t /*head*/) {
    const Pattern regular = groups(blocks, options.windows) | stripes(blocks, options.global, options.horizontal);
    return regular | scattered(blocks, options.random, options.causal, generator);
  });
}

BlockLayout bigbird(int64_t blocks, const BigBirdOptions& options, Generator& generator) {
  const OpScope scope("layouts::bigbird");
  return layout(blocks, options.heads, options.causal, [&](int64_t /*head*/) {
    const Pattern regular = band(blocks, options.window) | stripes(blocks, {{0, options.global}}, true);
    return regular | scattered(blocks, options.random, options.causal, generator);
  });
}

BlockLayout longformer(int64_t blocks, const LongformerOptions& options) {
  const OpScope scope("layouts::longformer");
  return layout(blocks, options.heads, options.causal,
                [&](int64_t /*head*/) { return band(blocks, options.window) | stripes(blocks, options.global, true); });
}

}  // namespace lacuna::layouts
