#pragma once

#include "lacuna/sparse/pattern/segment_kernels.h"
#include "lacuna/tensor/cpu/parallel.h"

namespace lacuna::detail::cpu {

/// Calls body(segment, part) for each, in order within `parts` ranges that hold about equally many positions.
template <class Body>
void for_segments(const RawSegments& segments, int parts, const Body& body) {
  const auto first_of = [&](int64_t part) {
    return part == parts ? segments.count
                         : steps::first_at_least(segments.offsets, 0, segments.count, segments.total / parts * part);
  };
  parallel_tasks(parts, parts, [&](int64_t part, int /*thread*/) {
    for (int64_t segment = first_of(part), end = first_of(part + 1); segment < end; ++segment) body(segment, part);
  });
}

}  // namespace lacuna::detail::cpu
