// QuadTree's products with listed keys are bound by gathers. A team takes up to four siblings of one head, and reads or
// adds to each of their keys once, 16 bytes to a lane.

#include "lacuna/sparse/products/cuda/lanes.cuh"
#include "lacuna/sparse/quadtree/kernels.h"

namespace lacuna::detail::cuda {
namespace {

using Result = ListedProduct::Result;
using Values = Pack<float, kPerLane<float>>;
constexpr int kSiblings = 4, kPack = kPerLane<float>;

/// `family` queries in a row share each list.
template <Result kResult>
__global__ void __launch_bounds__(Lanes::kBlock)
    listed_kernel(const __grid_constant__ ListedProduct p, Slots<kInFlight> team, int64_t family, int64_t tasks,
                  BadIndex* report) {
  team.for_tasks(tasks, [&](int64_t list) {
    const int64_t head = take_digit(list, p.heads), skipped = take_digit(list, ceil_div(family, kSiblings)) * kSiblings;
    const int64_t first_query = list * family + skipped, row_stride = p.heads * p.width;
    const int siblings = static_cast<int>(min(family - skipped, int64_t{kSiblings})), column = team.lane() * kPack;
    const bool has_column = column < p.width;
    float* queries = static_cast<float*>(p.queries) + first_query * row_stride + head * p.width + column;
    float* table =
        static_cast<float*>(p.table) + first_query / p.query_count * p.keys * row_stride + head * p.width + column;

    Values own[kSiblings] = {};
#pragma unroll
    for (int s = 0; s < kSiblings; ++s) {
      if (kResult != Result::queries && has_column && s < siblings) own[s] = load_raw<kPack>(queries + s * row_stride);
    }
    for (int64_t first = 0; first < p.candidates; first += kInFlight) {
      const int64_t candidate = first + team.slot();
      const bool has_candidate = candidate < p.candidates;
      int64_t key = has_candidate ? p.index[(list * p.candidates + candidate) * p.heads + head] : -1;
      if (has_candidate && (key < 0 || key >= p.keys)) {
        report_bad_index(report, p.op, key, p.keys);
        key = -1;
      }
      float* weights = static_cast<float*>(p.weights) + (first_query * p.candidates + candidate) * p.heads + head;
      const int64_t sibling_stride = p.candidates * p.heads;
      float slot_weights[kSiblings];
#pragma unroll
      for (int s = 0; s < kSiblings; ++s)
        slot_weights[s] = kResult != Result::weights && key >= 0 && s < siblings ? weights[s * sibling_stride] : 0;

      Values rows[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int listed = team.from_slot(static_cast<int>(key), i);
        if constexpr (kResult == Result::table) {
#pragma unroll
          for (int s = 0; s < kSiblings; ++s) {
            const float weight = team.from_slot(slot_weights[s], i);
            for (int j = 0; j < kPack; ++j) rows[i][j] += weight * own[s][j];
          }
          if (has_column && listed >= 0) add_pack(table + listed * row_stride, rows[i]);
        } else if (has_column && listed >= 0) {
          rows[i] = load_raw<kPack>(table + listed * row_stride);
        }
      }
#pragma unroll
      for (int s = 0; s < kSiblings && kResult != Result::table; ++s) {
        float parts[kInFlight] = {};
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const float weight = kResult == Result::queries ? team.from_slot(slot_weights[s], i) : 0;
          for (int j = 0; j < kPack; ++j)
            kResult == Result::queries ? own[s][j] += weight * rows[i][j] : parts[i] += own[s][j] * rows[i][j];
        }
        if constexpr (kResult == Result::weights) {
          const float product = team.sum_for_slot(parts);
          if (has_candidate && s < siblings && team.leads_slot()) weights[s * sibling_stride] = product;
        }
      }
    }
#pragma unroll
    for (int s = 0; s < kSiblings; ++s) {
      if (kResult == Result::queries && has_column && s < siblings) store_pack(queries + s * row_stride, own[s]);
    }
  });
}

}  // namespace

bool multiply_listed_in_packs(const ListedProduct& p) {
  const bool fits = p.dtype == DType::f32 && p.width % kPack == 0 && p.width <= kWarp * kPack && p.keys <= INT32_MAX &&
                    is_aligned(p.queries) && is_aligned(p.table);
  if (!fits) return false;
  const Slots<kInFlight> team{Lanes(std::max<int64_t>(p.width / kPack, kInFlight))};
  const int64_t family = p.siblings_share_index ? p.siblings : 1;
  const int64_t tasks = p.batch * p.query_count / family * ceil_div(family, kSiblings) * p.heads;
  launch(p.result == Result::weights   ? listed_kernel<Result::weights>
         : p.result == Result::queries ? listed_kernel<Result::queries>
                                       : listed_kernel<Result::table>,
         team.grid(tasks), p, team, family, tasks, bad_index_report());
  return true;
}

}  // namespace lacuna::detail::cuda
