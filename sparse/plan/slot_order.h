#pragma once

#include <cstdint>

#include "lacuna/tensor/detail/portable.h"

namespace lacuna::detail {

/// Queries or keys in an order that fills tiles. Each 64 slots hold a box of the tokens' grid, or each room holds whole
/// windows, and some slots stay empty. With null lists, the tokens keep their own order.
struct SlotOrder {
  static constexpr int kBox = 64, kStrip = 16, kLargestRoom = 256;

  /// It is -1 for an empty slot.
  LACUNA_HOST_DEVICE int64_t token(int64_t slot) const { return tokens == nullptr ? slot : tokens[slot]; }
  /// Where an array of so many slots has that token: at its slot, unless the kernels work in place. It is -1 past the
  /// end.
  LACUNA_HOST_DEVICE int row(int64_t slot, int64_t count) const {
    return slot >= count ? -1 : is_in_place ? tokens[slot] : static_cast<int>(slot);
  }

  const int32_t *tokens = nullptr, *slots = nullptr;
  int64_t token_count = 0, slot_count = 0;

  /// To work in place, Hopper's copy engine sees the tokens as lines of this length, and loads a box in pieces of
  /// `width` tokens from each of `height` lines. These are the column and the line at which each piece begins.
  const int32_t* corners = nullptr;
  int line = 0, width = 0, height = 0;
  /// Or a block gathers a room of so many slots.
  int room = 0;
  bool is_in_place = false;
};

struct SlotOrders {
  SlotOrder queries, keys;
};

/// A pattern may be split into so many grids, each with orders of its own.
inline constexpr int kMostGrids = 3;

}  // namespace lacuna::detail
