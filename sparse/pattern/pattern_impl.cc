#include "lacuna/sparse/pattern/pattern_impl.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "lacuna/sparse/pattern/segments.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/random_stream.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {

namespace {

constexpr int64_t kEntriesPerStructuredRun = 4;

Csr csr_of(const RunRows& runs, int64_t nnz) {
  Csr csr{entry_offsets(runs), empty({nnz}, DType::i32)};
  auto* column = csr.columns.data<int32_t>();
  for (const Run run : runs.runs()) {
    for (int64_t i = 0; i < run.count; ++i) *column++ = static_cast<int32_t>(run.at(i));
  }
  return csr;
}

RunRows runs_of(const Csr& csr) {
  const auto* offsets = elements<int64_t>(csr.offsets);
  const auto* columns = elements<int32_t>(csr.columns);
  RunRows runs(csr.offsets.numel() - 1);
  for (int64_t row = 0; row + 1 < csr.offsets.numel(); ++row) {
    for (int64_t entry = offsets[row]; entry < offsets[row + 1]; ++entry) runs.add(Run::of(columns[entry], 1));
    runs.end_row();
  }
  return runs;
}

}  // namespace

PatternImpl::PatternImpl(const Shape& sizes, RunRows runs, Device home)
    : shape(sizes), matrices(leading(sizes, 2).numel()), height(sizes[-2]), width(sizes[-1]), device(home) {
  for (const Run run : runs.runs())
    require(!__builtin_add_overflow(nnz, run.count, &nnz), "there are over 2^63 entries");
  structured_ = nnz >= kEntriesPerStructuredRun * std::ssize(runs.runs());
  plan<RunRows>(Device::cpu(), 0, [&] { return std::move(runs); });
}

PatternImpl::PatternImpl(const Shape& sizes, Csr csr)
    : shape(sizes),
      matrices(leading(sizes, 2).numel()),
      height(sizes[-2]),
      width(sizes[-1]),
      device(csr.offsets.device()),
      nnz(csr.columns.numel()),
      born_as_csr_(true) {
  plan<Csr>(device, 0, [&] { return std::move(csr); });
}

PatternImpl::~PatternImpl() {
  // A plan may be a pattern with plans of its own. The outermost destructor frees them all in a loop.
  using Plans = std::multimap<PlanKey, std::shared_ptr<const void>>;
  constinit thread_local Plans* outermost = nullptr;
  Plans own;
  const Override freeing(outermost, outermost == nullptr ? &own : outermost);
  outermost->merge(plans_);
  while (!own.empty()) own.extract(own.begin());
}

const RunRows& PatternImpl::runs() const {
  return plan<RunRows>(Device::cpu(), 0, [&] { return runs_of(csr(Device::cpu())); });
}

const Csr& PatternImpl::csr(Device on) const {
  return plan<Csr>(on, 0, [&] {
    const Csr source = born_as_csr_ ? csr(device) : csr_of(runs(), nnz);
    return Csr{packed(source.offsets, {DType::i64, on}), packed(source.columns, {DType::i32, on})};
  });
}

uint64_t PatternImpl::fingerprint() const {
  return plan(Device::cpu(), 0, [&] {
    uint64_t hash = width;
    const auto add = [&](const auto& row, const auto& as_run) {
      uint64_t sum = 0, count = 0, last = 0;
      for (const auto& each : row) {
        const Run run = as_run(each);
        sum += (run.first + run.last()) * run.count / 2, count += run.count, last = run.last();
      }
      hash = split_mix(split_mix(split_mix(hash, count), sum), last);
    };
    if (!born_as_csr_) {
      const RunRows& rows = runs();
      for (int64_t row = 0; row < rows.size(); ++row) add(rows[row], std::identity());
      return hash;
    }
    const std::vector<int64_t> offsets = csr(device).offsets.to_vector<int64_t>();
    const std::vector<int32_t> columns = csr(device).columns.to_vector<int32_t>();
    for (int64_t row = 0; row < row_count(); ++row) {
      add(std::span(columns).subspan(offsets[row], offsets[row + 1] - offsets[row]),
          [](int32_t column) { return Run::of(column, 1); });
    }
    return hash;
  });
}

void PatternImpl::show_to_capture() const {
  const auto self = weak_from_this().lock();
  if (self == nullptr) return;  // It is still being made.
  const auto hash = [&] {
    const NoCapture outside;
    return fingerprint();
  };
  keep_for_replays(self, hash());
}

int64_t checked_pattern_shape(const Shape& shape) {
  require(shape.size() >= 2, "a pattern's shape is [..., M, N], not ", shape);
  require(shape[-2] >= 0 && shape[-2] <= INT32_MAX && shape[-1] >= 0 && shape[-1] <= INT32_MAX,
          "a pattern's M and N must be from 0 to ", INT32_MAX, ", but its shape is ", shape);
  // Kernels also count the columns of all the matrices.
  concatenated(leading(shape, 2), shape[-1]).numel();
  return leading(shape, 1).numel();
}

void require_one_matrix(const Pattern& pattern) {
  require(pattern.shape().size() == 2, "the pattern must be one matrix, but its shape is ", pattern.shape());
}

Pattern make_pattern(const Shape& shape, Csr csr) {
  return Pattern(std::make_shared<PatternImpl>(shape, std::move(csr)));
}

Pattern make_pattern(const Shape& shape, RunRows runs, Device device) {
  return Pattern(std::make_shared<PatternImpl>(shape, std::move(runs), device));
}

int64_t forecast_runs(int64_t rows, const std::function<void(RunRows&, int64_t)>& fill) {
  // The longest few are left out, since they may be rare.
  constexpr int64_t kSamples = 64, kLeftOut = 4;
  constexpr double kGoldenRatio = 0.6180339887498949;  // Its multiples are spread evenly, and follow no period.
  RunRows sample(1);
  std::vector<double> sizes;
  double total = 0;
  for (int64_t i = 1; i <= kSamples && rows >= kSamples; ++i) {
    sample.clear();
    fill(sample, static_cast<int64_t>(std::fmod(i * kGoldenRatio, 1) * rows));
    sizes.push_back(sample.runs().size());
    if (i <= kLeftOut) continue;
    std::ranges::sort(sizes);
    total =
        std::min(std::accumulate(sizes.begin(), sizes.end() - kLeftOut, 0.0) / (kSamples - kLeftOut) * rows, 0x1p58);
    require_memory(Device::cpu(), static_cast<int64_t>(total), sizeof(Run));
  }
  return static_cast<int64_t>(total * 1.125);
}

Pattern striped_pattern(int64_t n, RunRow lines, bool horizontal) {
  RunRows columns(1);
  columns.add_with_strides(lines);
  const RunRow runs = columns.runs();
  return sized_pattern_by_rows({n, n}, [&](RunRows& rows, int64_t row) {
    const auto next = std::ranges::lower_bound(runs, row, {}, &Run::last);
    if (horizontal && next != runs.end() && next->contains(row))
      rows.add(Run::of(0, n));
    else
      rows.add(runs);
  });
}

Tensor entry_offsets(const RunRows& runs) {
  Tensor offsets = empty({runs.size() + 1}, DType::i64);
  auto* offset = offsets.data<int64_t>();
  offset[0] = 0;
  for (int64_t row = 0; row < runs.size(); ++row) offset[row + 1] = offset[row] + entry_count(runs[row]);
  return offsets;
}

HostVector<int64_t> host_indices(const Tensor& index, const char* name, int64_t size) {
  const Tensor host = checked_indices(index, name, size, Device::cpu());
  return {elements<int64_t>(host), elements<int64_t>(host) + host.numel()};
}

}  // namespace lacuna::detail
