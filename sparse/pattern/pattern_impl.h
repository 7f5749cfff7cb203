#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>
#include <typeindex>

#include "lacuna/sparse/pattern.h"
#include "lacuna/sparse/pattern/runs.h"
#include "lacuna/tensor/create.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna::detail {

struct Csr {
  Tensor offsets;  ///< i64 [rows + 1]
  Tensor columns;  ///< i32 [nnz]
};

/// A pattern is born as runs or as CSR. The other form, and every plan, is made on first use and kept.
class PatternImpl : public std::enable_shared_from_this<PatternImpl> {
 public:
  PatternImpl(const Shape& sizes, RunRows runs, Device home);
  PatternImpl(const Shape& sizes, Csr csr);
  ~PatternImpl();

  const RunRows& runs() const;
  const Csr& csr(Device on) const;
  /// Whether its runs are long enough to be a better description than its columns.
  bool is_structured() const { return structured_; }
  bool is_born_as_runs() const { return !born_as_csr_; }
  /// Whether it was born as CSR on a GPU, so that the host may never have seen its entries.
  bool is_listed_on_a_gpu() const { return born_as_csr_ && device.is_cuda(); }

  /// The plan for a device and a variant, which `build` returns the first time. Each builder has a plan of its own,
  /// but those that name the plan's type share one.
  template <class Shared = void, class Build>
  const auto& plan(Device on, int variant, const Build& build) const {
    using Plan = std::conditional_t<std::is_void_v<Shared>, std::invoke_result_t<Build>, Shared>;
    using Key = std::conditional_t<std::is_void_v<Shared>, Build, Shared>;
    // A graph holds the addresses of plans. They are built outside it, and live as long as it does.
    if (is_capturing()) show_to_capture();
    const NoCapture outside;
    const std::scoped_lock lock(mutex_);
    std::shared_ptr<const void>& kept = plans_[{typeid(Key), on.is_cpu() ? -1 : on.index(), variant}];
    if (kept == nullptr) kept = std::make_shared<const Plan>(build());
    return *static_cast<const Plan*>(kept.get());
  }

  /// A hash of the entries, whichever form they are in.
  uint64_t fingerprint() const;

  int64_t row_count() const { return matrices * height; }

  const Shape shape;
  const int64_t matrices, height, width;
  const Device device;
  int64_t nnz = 0;

 private:
  using PlanKey = std::tuple<std::type_index, int, int>;

  void show_to_capture() const;

  bool born_as_csr_ = false;
  bool structured_ = false;
  mutable std::recursive_mutex mutex_;  // One plan may be built from another.
  mutable std::map<PlanKey, std::shared_ptr<const void>> plans_;
};

/// Returns the number of rows in all its matrices.
int64_t checked_pattern_shape(const Shape& shape);
void require_one_matrix(const Pattern& pattern);

Pattern make_pattern(const Shape& shape, Csr csr);
Pattern make_pattern(const Shape& shape, RunRows runs, Device device = Device::cpu());

/// Builds a pattern by calling fill(runs, row) for each row in turn.
template <class Fill>
Pattern pattern_by_rows(const Shape& shape, const Fill& fill, Device device = Device::cpu()) {
  const int64_t count = checked_pattern_shape(shape);
  RunRows runs(count);
  for (int64_t row = 0; row < count; ++row) {
    fill(runs, row);
    runs.end_row();
  }
  return make_pattern(shape, std::move(runs), device);
}

/// About how many runs these rows will take, from a sample of them. Far too many for the memory limit is an Error.
int64_t forecast_runs(int64_t rows, const std::function<void(RunRows&, int64_t)>& fill);

/// For rows that may take many runs each, so that too large a pattern is refused early. `fill` must give any row on its
/// own, in any order and more than once.
template <class Fill>
Pattern sized_pattern_by_rows(const Shape& shape, const Fill& fill, Device device = Device::cpu()) {
  constexpr int64_t kFewRuns = 1 << 16;
  bool is_sized = false;
  const auto fill_and_size = [&](RunRows& runs, int64_t row) {
    fill(runs, row);
    if (is_sized || std::ssize(runs.runs()) < kFewRuns + 2 * row) return;
    is_sized = true;
    runs.reserve(forecast_runs(checked_pattern_shape(shape), fill));
  };
  return pattern_by_rows(shape, fill_and_size, device);
}

/// [n, n] with these columns full, and with `horizontal` the same rows too.
Pattern striped_pattern(int64_t n, RunRow lines, bool horizontal);

/// Where each row's entries begin, as an i64 tensor on the CPU.
Tensor entry_offsets(const RunRows& runs);

/// A copy of an array of plain structs or numbers, as a flat tensor of `dtype`.
template <class T>
Tensor upload(const HostVector<T>& values, DType dtype, Device device) {
  const std::size_t count = values.size() * sizeof(T) / element_size(dtype);
  return from_host(values.data(), count, Shape(count), {dtype, device});
}

/// The elements of an index tensor on the CPU, each checked to be from 0 to `size` - 1.
HostVector<int64_t> host_indices(const Tensor& index, const char* name, int64_t size);

}  // namespace lacuna::detail
