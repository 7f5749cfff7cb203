#pragma once

#include <optional>
#include <vector>

#include "lacuna/sparse/pattern/selected.h"
#include "lacuna/sparse/plan/tile_lists.h"
#include "lacuna/tensor/detail/raw_array.h"

namespace lacuna::detail {

class PatternImpl;

struct KeptPlan : TilePlan {
  std::vector<Buffer> memory;
};

/// A large pattern whose rows are ranges, such as a causal one, is planned sooner by the GPU, as a selection would be.
/// For any other this returns nothing.
std::optional<KeptPlan> plan_as_ranges(const PatternImpl& pattern, int tile, Device device, bool is_forward_only);

struct RangePlanKernels {
  KeptPlan (*plan)(const Selected& ranges, int tile, bool is_forward_only, int64_t masks_per_row);

  static const RangePlanKernels cuda;
};

}  // namespace lacuna::detail
