#include "lacuna/sparse/pattern/pattern_impl.h"

#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {

using std::int64_t;

namespace {

constexpr int64_t kEntriesPerStructuredRun = 4;

Csr csr_of(const RunRows& runs, int64_t nnz) {
  Csr csr{entry_offsets(runs), empty({nnz}, DType::i32)};
  auto* column = csr.columns.data<std::int32_t>();
  for (const Run run : runs.runs()) {
    for (int64_t i = 0; i < run.count; ++i) *column++ = static_cast<std::int32_t>(run.at(i));
  }
  return csr;
}

RunRows runs_of(const Csr& csr) {
  const auto* offsets = elements<int64_t>(csr.offsets);
  const auto* columns = elements<std::int32_t>(csr.columns);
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

const RunRows& PatternImpl::runs() const {
  return plan<RunRows>(Device::cpu(), 0, [&] { return runs_of(csr(Device::cpu())); });
}

const Csr& PatternImpl::csr(Device on) const {
  return plan<Csr>(on, 0, [&] {
    const Csr source = born_as_csr_ ? csr(device) : csr_of(runs(), nnz);
    return Csr{packed(source.offsets, {DType::i64, on}), packed(source.columns, {DType::i32, on})};
  });
}

int64_t checked_pattern_shape(const Shape& shape) {
  require(shape.size() >= 2, "a pattern's shape is [..., M, N], not ", shape);
  require(shape[-2] >= 0 && shape[-2] <= INT32_MAX && shape[-1] >= 0 && shape[-1] <= INT32_MAX,
          "a pattern's M and N must be from 0 to ", INT32_MAX, ", but its shape is ", shape);
  // Kernels also count the columns of all the matrices.
  concatenated(leading(shape, 2), shape[-1]).numel();
  return leading(shape, 1).numel();
}

Pattern make_pattern(const Shape& shape, Csr csr) {
  return Pattern(std::make_shared<PatternImpl>(shape, std::move(csr)));
}

Pattern make_pattern(const Shape& shape, RunRows runs, Device device) {
  return Pattern(std::make_shared<PatternImpl>(shape, std::move(runs), device));
}

Tensor entry_offsets(const RunRows& runs) {
  Tensor offsets = empty({runs.size() + 1}, DType::i64);
  auto* offset = offsets.data<int64_t>();
  offset[0] = 0;
  for (int64_t row = 0; row < runs.size(); ++row) offset[row + 1] = offset[row] + entry_count(runs[row]);
  return offsets;
}

HostVector<int64_t> host_indices(const Tensor& index, const char* name, int64_t size) {
  require_index(index, name);
  const Tensor host = packed(index, {DType::i64, Device::cpu()});
  HostVector<int64_t> values(elements<int64_t>(host), elements<int64_t>(host) + host.numel());
  for (std::size_t i = 0; i < values.size(); ++i) {
    require(values[i] >= 0 && values[i] < size, name, "[", i, "] is ", values[i], ", which is out of range for size ",
            size);
  }
  return values;
}

}  // namespace lacuna::detail
