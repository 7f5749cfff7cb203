#include "lacuna/sparse/pattern/segments.h"

#include "lacuna/tensor/detail/check.h"

namespace lacuna::detail {

void for_items(Device device, int64_t count, const ItemStep& step) {
  if (count > 0) kernels<SegmentKernels>(device).for_items(count, step);
}

Segments::Segments(Device device, int64_t count, const std::function<void(const Tensor&)>& measure)
    : offsets(count > 0 ? empty({count + 1}, {DType::i64, device}) : zeros({1}, {DType::i64, device})) {
  if (count == 0) return;
  const Tensor summary = empty({3}, offsets.options());
  measure(narrowed(offsets, 0, 1, count));
  kernels<SegmentKernels>(device).accumulate(elements<int64_t>(offsets), count, elements<int64_t>(summary));
  const std::vector<int64_t> found = summary.to_vector<int64_t>();
  total = found[0], lengths = {found[1], found[2]};
}

void Segments::for_positions(const SegmentStep& step) const {
  if (total > 0) kernels<SegmentKernels>(offsets.device()).for_positions(raw(), step);
}

void Segments::sort_each(const Tensor& values, int64_t size) const {
  if (lengths.longest > 1) kernels<SegmentKernels>(offsets.device()).sort_each(raw(), elements<int32_t>(values), size);
}

Segments Segments::grouped(const Tensor& groups) const {
  const int64_t count = groups.numel() - 1;
  return {groups.device(), count, [&](const Tensor& out) {
            for_items(groups.device(), count,
                      steps::GroupLength{elements<int64_t>(groups), raw().offsets, elements<int64_t>(out)});
          }};
}

Pattern Segments::pattern(const Tensor& columns, int64_t width) const {
  return pattern_with_lengths({offsets.numel() - 1, width}, {offsets, columns}, lengths);
}

Segments row_segments(Device device, const steps::ListedRows& rows, int64_t count, int64_t most) {
  return {device, count, [&](const Tensor& lengths) {
            for_items(device, count, steps::RowLength{rows, most, elements<int64_t>(lengths)});
          }};
}

bool finds_fault(Device device, int64_t count, const std::function<ItemStep(bool*)>& check) {
  const Tensor fault = zeros({}, {DType::boolean, device});
  for_items(device, count, check(elements<bool>(fault)));
  return fault.item<bool>();
}

Tensor checked_indices(const Tensor& index, const char* name, int64_t size, Device device) {
  require_index(index, name);
  Tensor listed = packed(index, {DType::i64, device});
  const auto check = [&](bool* fault) { return steps::CheckIndex{elements<int64_t>(listed), size, fault}; };
  if (device.is_cuda() && !finds_fault(device, listed.numel(), check)) return listed;
  const Tensor host = packed(listed, {DType::i64, Device::cpu()});
  const auto* values = elements<int64_t>(host);
  for (int64_t i = 0, count = host.numel(); i < count; ++i) {
    if (values[i] < 0 || values[i] >= size)
      fail(name, "[", i, "] is ", values[i], ", which is out of range for size ", size);
  }
  return listed;
}

Tensor entries_at(const PatternImpl& pattern, const Tensor& rows, const Tensor& columns) {
  const Tensor row_list = packed(rows, DType::i64), column_list = packed(columns, DType::i64);
  Tensor entries = empty(rows.shape(), row_list.options());
  for_items(rows.device(), rows.numel(),
            steps::Find{entries_of(pattern, rows.device()), elements<int64_t>(row_list), elements<int64_t>(column_list),
                        elements<int64_t>(entries)});
  return entries;
}

}  // namespace lacuna::detail
