#pragma once

#include <vector>

#include "lacuna/sparse/pattern/selected.h"
#include "lacuna/sparse/plan/tile_lists.h"
#include "lacuna/tensor/cuda/launch.cuh"

// A selection of blocks, planned on the GPU in both directions. Every array's size follows from shapes alone.

namespace lacuna::detail::cuda {

/// Keeps what a plan points into.
class PlanMemory {
 public:
  template <class T>
  T* allocate(const Shape& shape) {
    return elements<T>(keep(Buffer({shape.numel(), sizeof(T)}, DType::u8, device())));
  }
  const Buffer& keep(const Buffer& buffer) { return buffers_.emplace_back(buffer); }

 private:
  std::vector<Buffer> buffers_;
};

/// Each list's blocks in order, without padding, repeats, or blocks that none of its queries sees.
struct BlockLists : Selected {
  __device__ const int32_t* blocks_of(int64_t list) const { return blocks + list * most_blocks(); }

  /// How many pieces of up to `keys` keys a query takes, where each block is cut into such pieces.
  __device__ int pieces_of(int64_t matrix, int query, int keys) const {
    const int64_t list = matrix * lists + query / queries;
    const int end = range(matrix, query).end;
    int count = counts[list];
    while (count > 0 && blocks_of(list)[count - 1] * block_size >= end) --count;
    if (count == 0) return 0;
    const int last = min(block_size, end - blocks_of(list)[count - 1] * block_size);
    return (count - 1) * ((block_size - 1) / keys + 1) + (last - 1) / keys + 1;
  }

  int32_t *blocks = nullptr, *counts = nullptr;
};

/// Ranges need no lists. A bad index is left out, and is reported as a fault of `op` unless that is null.
BlockLists tidy_lists(const Selected& selected, const char* op, PlanMemory& memory);

/// For each block, the lists that take it, in order. It covers a stretch of each matrix's lists.
struct Takers {
  struct Taker {
    int list, slot;  ///< The list within its matrix, and the block's place in it.
  };
  struct Task {
    int64_t block, begin, end;
    bool is_whole;
  };

  __device__ Taker at(int64_t position) const { return unpacked(places[position]); }
  __device__ Taker unpacked(int64_t place) const {
    const auto slot = static_cast<int>(take_digit(place, most_blocks));
    return {static_cast<int>(first_list + take_digit(place, lists)), slot};
  }

  /// Makes a block with more takers than this into several tasks, which end where a multiple of it does.
  void cut_into(int64_t length) { piece_length = length, cuts = (lists * most_blocks - 1) / length; }
  /// Of one matrix. Many are empty.
  __host__ __device__ int64_t tasks() const { return cuts + block_count; }

  __device__ Task task(int64_t matrix, int64_t number) const {
    const int64_t* own = offsets + matrix * block_count;
    const int64_t cut = number < cuts ? own[0] + (number + 1) * piece_length : 0;
    if (number < cuts && cut >= own[block_count]) return {};
    const int64_t block = number < cuts ? keys[cut] - matrix * block_count : number - cuts;
    const int64_t begin = own[block], end = own[block + 1];
    const bool is_whole = end - begin <= piece_length;
    if (number < cuts) return is_whole || cut == begin ? Task{} : Task{block, cut, min(end, cut + piece_length), false};
    return {block, begin, is_whole ? end : own[0] + round_up(begin - own[0] + 1, piece_length), is_whole};
  }

  const int64_t* offsets;  ///< [matrices * block_count + 1]
  const int64_t *keys, *places;
  int64_t block_count, most_blocks, first_list, lists;
  int64_t piece_length = INT64_MAX, cuts = 0;
};

Takers find_takers(const BlockLists& lists, int64_t first_list, int64_t count, PlanMemory& memory);

/// The lists of tiles that some passes walk.
enum class Walk { forward, two_passes, one_pass };

/// For ranges, and for blocks that are made of whole tiles. It makes only the lists of that walk.
TilePlan plan_tiles(const BlockLists& lists, int tile, Walk walk, PlanMemory& memory);

}  // namespace lacuna::detail::cuda
