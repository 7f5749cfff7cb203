#include "lacuna/nn/detail/optimizer_kernels.h"
#include "lacuna/tensor/cuda/early_launch.cuh"

namespace lacuna::detail {
namespace {

using namespace cuda;

/// As many slots as fit among a kernel's arguments. A block takes one chunk.
struct SlotTable {
  static constexpr int kCapacity = 53;

  /// `prepare(slot)` returns what to call for each of this thread's elements.
  template <class Prepare>
  __device__ void for_elements(const Prepare& prepare) const {
    int index = 0;
    while (blockIdx.x >= ends[index]) ++index;
    const Slot& slot = slots[index];
    const int64_t begin = (blockIdx.x - (index == 0 ? 0 : ends[index - 1])) * kSlotChunk,
                  end = min(slot.count, begin + kSlotChunk);
    const auto body = prepare(slot);
#pragma unroll 4
    for (int64_t i = begin + threadIdx.x; i < end; i += kThreads) body(i);
  }

  /// All the slots were advanced by one kernel, so they agree.
  __device__ bool is_skipped() const { return slots[0].progress->is_skipped != 0; }

  Grid grid() const { return Grid(ends[count - 1]); }

  Slot slots[kCapacity];
  unsigned ends[kCapacity];  // Of each slot's chunks.
  int count;
};

/// Calls body.operator()<T>(table) for each tableful.
template <class Body>
void for_tables(std::span<const Slot> slots, DType dtype, const Body& body) {
  while (!slots.empty()) {
    SlotTable table{};
    for (unsigned chunks = 0; table.count < SlotTable::kCapacity && !slots.empty(); slots = slots.subspan(1)) {
      table.slots[table.count] = slots[0];
      table.ends[table.count++] = chunks += static_cast<unsigned>(ceil_div(slots[0].count, kSlotChunk));
    }
    with_float_type(dtype, [&]<class T>() { body.template operator()<T>(table); });
  }
}

__global__ void advance_kernel(const __grid_constant__ SlotTable table, UpdateRule rule, const BadIndex* report) {
  wait_for_earlier_kernels();
  const bool is_skipped = report->op != nullptr;  // The report is in the host's memory, so only this kernel reads it.
  Progress& progress = *table.slots[threadIdx.x].progress;
  Progress next = progress;
  next.advance(rule);
  if (!is_skipped) progress = next;
  progress.is_skipped = is_skipped ? 1 : 0;
}

template <class T, class Real>
__device__ __forceinline__ void update_element(const Update<Real>& update, const Slot& slot, int64_t i, Real grad) {
  grad *= update.grad_factor;
  T& stored = static_cast<T*>(slot.parameter)[i];
  Real value = convert_element<Real>(stored);
  if constexpr (kIsHalf<T>) {
    const float exact = slot.master[i];
    value = convert_element<Real>(convert_element<T>(exact)) == value ? exact : value;
  }
  Real *first = static_cast<Real*>(slot.first_moment), *second = static_cast<Real*>(slot.second_moment);
  value = second != nullptr  ? update.adam(value, grad, first[i], second[i])
          : first != nullptr ? update.with_momentum(value, grad, first[i])
                             : update.plain(value, grad);
  if constexpr (kIsHalf<T>) slot.master[i] = value;
  stored = convert_element<T>(value);
}

/// The bounds keep Adam's rare branch from taking registers, and so blocks, from the usual one.
template <class T, class Real = Compute<T>>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 5 : 8)
    update_kernel(const __grid_constant__ SlotTable table, UpdateRule rule, const double* learning_rate) {
  wait_for_earlier_kernels();
  if (table.is_skipped()) return;
  table.for_elements([&](const Slot& slot) {
    return [&slot, update = Update<Real>(rule, slot, *learning_rate)](int64_t i) {
      update_element<T>(update, slot, i, convert_element<Real>(static_cast<const T*>(slot.grad)[i]));
    };
  });
}

/// A warp takes a row. It passes over an index that is out of range, which the lookup has reported.
template <class T, class Real = Compute<T>>
__global__ void update_rows_kernel(Slot slot, SlotRows rows, UpdateRule rule, const double* learning_rate) {
  if (slot.progress->is_skipped != 0) return;
  const Update<Real> update(rule, slot, *learning_rate);
  const int lane = threadIdx.x % kWarp;
  for (int64_t row = thread_index() / kWarp; row < rows.count; row += thread_count() / kWarp) {
    const T* grad = static_cast<const T*>(slot.grad) + row * rows.width;
    bool moves = false;
    for (int64_t i = lane; i < rows.width; i += kWarp) moves |= convert_element<Real>(grad[i]) != 0;
    if (!__any_sync(kWholeWarp, moves)) continue;
    if (rows.indices != nullptr && (rows.indices[row] < 0 || rows.indices[row] >= slot.count / rows.width)) continue;
    const int64_t first = rows.first_element(row);
    for (int64_t i = lane; i < rows.width; i += kWarp)
      update_element<T>(update, slot, first + i, convert_element<Real>(grad[i]));
  }
}

template <class T>
__global__ void squares_kernel(const __grid_constant__ SlotTable table, double unit, double* sums) {
  wait_for_earlier_kernels();
  double total = 0;
  table.for_elements([&](const Slot& slot) {
    return [&total, unit, grads = static_cast<const T*>(slot.grad)](int64_t i) {
      const auto grad = convert_element<double>(grads[i]) * (sizeof(T) == 8 ? unit : 1);
      total += grad * grad;
    };
  });
  total = across_team(total, Plus(), kThreads);
  if (threadIdx.x == 0) sums[blockIdx.x] = total;
}

template <class T, class Real = Compute<T>>
__global__ void scale_kernel(const __grid_constant__ SlotTable table, const double* factor) {
  if (*factor == 1) return;
  table.for_elements([&](const Slot& slot) {
    return [scale = static_cast<Real>(*factor), grads = static_cast<T*>(slot.grad)](int64_t i) {
      grads[i] = convert_element<T>(convert_element<Real>(grads[i]) * scale);
    };
  });
}

template <class T>
__global__ void copy_kernel(const __grid_constant__ SlotTable table) {
  if (!table.is_skipped()) return;
  table.for_elements([](const Slot& slot) {
    return [&slot](int64_t i) { static_cast<T*>(slot.parameter)[i] = static_cast<const T*>(slot.grad)[i]; };
  });
}

void advance_steps(std::span<const Slot> slots, const UpdateRule& rule) {
  for_tables(slots, DType::f64, [&]<class>(const SlotTable& table) {
    launch_early(advance_kernel, Grid(1, table.count), table, rule, bad_index_report());
  });
}

void update_parameters(std::span<const Slot> slots, DType dtype, const UpdateRule& rule, const double* learning_rate) {
  for_tables(slots, dtype, [&]<class T>(const SlotTable& table) {
    launch_early(update_kernel<T>, table.grid(), table, rule, learning_rate);
  });
}

void update_table(const Slot& slot, const SlotRows& rows, DType dtype, const UpdateRule& rule, const double* rate) {
  with_float_type(dtype, [&]<class T>() {
    launch(update_rows_kernel<T>, Grid::of_threads(rows.count * kWarp), slot, rows, rule, rate);
  });
}

void sum_squared_gradients(std::span<const Slot> slots, DType dtype, double unit, double* sums) {
  for_tables(slots, dtype, [&]<class T>(const SlotTable& table) {
    launch_early(squares_kernel<T>, table.grid(), table, unit, sums);
    sums += table.grid().blocks;
  });
}

void scale_gradients(std::span<const Slot> slots, DType dtype, const double* factor) {
  for_tables(slots, dtype,
             [&]<class T>(const SlotTable& table) { launch(scale_kernel<T>, table.grid(), table, factor); });
}

void copy_skipped(std::span<const Slot> slots, DType dtype) {
  for_tables(slots, dtype, [&]<class T>(const SlotTable& table) { launch(copy_kernel<T>, table.grid(), table); });
}

}  // namespace

const OptimizerKernels OptimizerKernels::cuda{advance_steps,         update_parameters, update_table,
                                              sum_squared_gradients, scale_gradients,   copy_skipped};

}  // namespace lacuna::detail
