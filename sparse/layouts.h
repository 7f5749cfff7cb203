#pragma once

#include <cstdint>
#include <vector>

#include "lacuna/sparse/block_pattern.h"
#include "lacuna/tensor/random.h"

// The block layouts of well-known sparse transformers, for BlockPattern::from_layout. Every size counts blocks.
//
// With `heads` = 0 a layout's blocks are [blocks, blocks], and otherwise [heads, blocks, blocks].

namespace lacuna::layouts {

/// The blocks from `begin` up to, but not including, `end`.
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = begin + 1;
};

struct FixedOptions {
  std::int64_t local = 4;     ///< Blocks attend within groups of this many.
  std::int64_t global = 1;    ///< And to this many of every group: its last, in head 0.
  std::int64_t variants = 1;  ///< Head h takes the (h mod variants)-th such stretch from the end.
  bool horizontal = false;    ///< The global blocks also attend to all.
  bool causal = false;
  std::int64_t heads = 0;
};

/// The Sparse Transformer's (Child and others, 2019).
BlockLayout fixed(std::int64_t blocks, const FixedOptions& options = {});

struct VariableOptions {
  std::int64_t random = 0;                  ///< Further blocks in each row, drawn for each head.
  std::vector<std::int64_t> windows = {4};  ///< The sizes of the groups along the diagonal; the last repeats.
  std::vector<Range> global = {{0}};        ///< All attend to these.
  bool horizontal = false;
  bool causal = false;
  std::int64_t heads = 0;
};

BlockLayout variable(std::int64_t blocks, const VariableOptions& options = {},
                     Generator& generator = default_generator());

struct BigBirdOptions {
  std::int64_t random = 1;
  std::int64_t window = 3;  ///< |i - j| <= window / 2
  std::int64_t global = 1;  ///< The first so many attend to all, and all to them.
  bool causal = false;
  std::int64_t heads = 0;
};

/// Zaheer and others, 2020.
BlockLayout bigbird(std::int64_t blocks, const BigBirdOptions& options = {},
                    Generator& generator = default_generator());

struct LongformerOptions {
  std::int64_t window = 3;
  std::vector<Range> global = {{0}};  ///< These attend to all, and all to them.
  bool causal = false;
  std::int64_t heads = 0;
};

/// Beltagy, Peters and Cohan, 2020.
BlockLayout longformer(std::int64_t blocks, const LongformerOptions& options = {});

}  // namespace lacuna::layouts
