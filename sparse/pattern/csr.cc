#include "lacuna/sparse/pattern/csr.h"

#include "lacuna/sparse/pattern/segments.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {

Entries entries_of(const PatternImpl& pattern, Device device, int side) {
  const Csr& csr = pattern.csr(device);
  return {csr.offsets.data<int64_t>(),
          csr.columns.data<int32_t>(),
          pattern.row_count(),
          pattern.nnz,
          pattern.height,
          pattern.width,
          side};
}

const Tensor& entry_rows(const PatternImpl& pattern, Device device) {
  return pattern.plan(device, 0, [&] {
    Tensor rows = empty({pattern.nnz}, {DType::i64, device});
    const Entries csr = entries_of(pattern, device);
    const RawSegments segments{csr.offsets, csr.rows, csr.nnz, csr.width};
    if (pattern.nnz > 0)
      kernels<SegmentKernels>(device).for_positions(segments, steps::EntryRow{elements<int64_t>(rows)});
    return rows;
  });
}

const Tensor& rows_by_length(const PatternImpl& pattern, Device device) {
  return pattern.plan(device, 0, [&] {
    Tensor order = empty({pattern.row_count()}, {DType::i64, device});
    const Entries csr = entries_of(pattern, device);
    const int64_t longest = row_lengths(pattern).longest;
    if (order.numel() > 0) kernels<SegmentKernels>(device).order_rows(elements<int64_t>(order), csr, longest);
    return order;
  });
}

const RowLengths& row_lengths(const PatternImpl& pattern) {
  return pattern.plan<RowLengths>(Device::cpu(), 0, [&] {
    const Tensor offsets =
        pattern.is_structured() ? entry_offsets(pattern.runs()) : pattern.csr(pattern.device).offsets;
    Entries rows{};
    rows.offsets = elements<int64_t>(offsets), rows.rows = pattern.row_count();
    return row_segments(offsets.device(), {rows, nullptr}, rows.rows).lengths;
  });
}

Pattern pattern_with_lengths(const Shape& shape, Csr csr, RowLengths lengths) {
  const Pattern pattern = make_pattern(shape, std::move(csr));
  pattern.impl().plan<RowLengths>(Device::cpu(), 0, [&] { return lengths; });
  return pattern;
}

const TransposedCsr& transposed_csr(const PatternImpl& pattern, Device device) {
  return pattern.plan(device, 0, [&] {
    TransposedCsr out{{zeros({pattern.matrices * pattern.width + 1}, {DType::i64, device}),
                       empty({pattern.nnz}, {DType::i32, device})},
                      empty({pattern.nnz}, {DType::i64, device})};
    if (pattern.nnz == 0) return out;
    const Entries csr = entries_of(pattern, device);
    kernels<SegmentKernels>(device).transpose(out.csr.offsets, elements<int32_t>(out.csr.columns),
                                              elements<int64_t>(out.entries), csr);
    return out;
  });
}

}  // namespace lacuna::detail
