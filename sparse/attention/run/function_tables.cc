#include "lacuna/sparse/attention/run/function_tables.h"

#include <algorithm>
#include <bit>

#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/sparse/attention/function/traced.h"
#include "lacuna/sparse/attention/run/table_gradients.h"

namespace lacuna::detail {

bool score_learns_by_row(const AttentionCall& call) {
  const auto is_one = [](const PairRead& read) { return read.is_learned() && read.side != Side::pair; };
  return call.score != nullptr && std::ranges::any_of(call.score->program().reads, is_one);
}

FunctionTables::FunctionTables(AttentionProblem& problem, const AttentionCall& call, const AttentionInputs& inputs,
                               bool is_backward)
    : p_(problem) {
  for (const auto& [function, place] : {std::pair(call.product.get(), &problem.rule.product_function),
                                        std::pair(call.score.get(), &problem.rule.score_function)}) {
    if (function == nullptr) continue;
    const PairProgram& program = function->program();
    BoundProgram& bound = programs_.emplace_back(BoundProgram{program});
    for (std::size_t i = 0; i < program.reads.size(); ++i)
      bound.tables.push_back(bind(program.reads[i], function->own(inputs.captured)[i], program.channels, is_backward));
    *place = &bound;
  }
}

BoundProgram::Table FunctionTables::bind(const PairRead& read, const Tensor& tensor, int64_t channels,
                                         bool is_backward) {
  Table& table = tables_.emplace_back(Table{read, packed(tensor, read.held)});
  BoundProgram::Table bound{table.data.data_ptr()};
  if (!is_backward || !read.is_learned()) return bound;
  const TensorOptions options = table.data.options();
  const bool is_by_row = read.side == Side::query || read.side == Side::key;
  if (options.device.is_cpu() ? !is_by_row : is_deterministic()) {
    bound.bins = elements<int64_t>(table.sums = empty_bins(read.size, options));
  } else if (options.device.is_cpu()) {
    const int64_t rows = read.side == Side::query ? p_.q.rows : p_.k.rows;
    table.sums = zeros({p_.q.batch, p_.q.heads, rows, read.has_channels ? channels : 1}, options);
    bound.sums = table.sums.data_ptr();
  } else {
    // Additions to one address take turns, so a small table has many copies.
    constexpr int64_t kMostElements = 1 << 20, kMostCopies = 128;
    if (!is_by_row)
      bound.copies = std::bit_floor<uint32_t>(std::clamp<int64_t>(kMostElements / read.size, 1, kMostCopies));
    bound.sums = (table.sums = zeros({bound.copies, read.size}, options)).data_ptr();
  }
  return bound;
}

void FunctionTables::require_good_indices() const {
  for (const BoundProgram& bound : programs_) {
    require(bound.bad_size == 0, "in the ", bound.program.channels > 0 ? "product" : "score", " function, index ",
            bound.bad_index, " of take is out of range for size ", bound.bad_size);
  }
}

Tensor FunctionTables::total_of_rows(const Table& table) {
  const PairRead& read = table.read;
  Tensor rows = table.sums, total = zeros({read.size}, rows.options());
  if (read.batch_stride == 0) rows = sum(rows, 0, {.keepdim = true});
  if (read.head_stride == 0) rows = sum(rows, 1, {.keepdim = true});
  copy(view(total, rows.shape(), {read.batch_stride, read.head_stride, read.stride, 1}, read.first), rows);
  return total;
}

std::vector<Tensor> FunctionTables::gradients(const std::vector<Tensor>& wanted) const {
  std::vector<Tensor> found(wanted.size());
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const Tensor& sums = tables_[i].sums;
    if (!wanted[i].defined() || !sums.defined()) continue;
    const Tensor total = sums.dtype() == DType::i64 ? total_of_bins(sums)
                         : sums.dim() > 2           ? total_of_rows(tables_[i])
                         : sums.size(0) > 1         ? sum(sums, 0)
                                                    : sums;
    found[i] = packed(reshaped(total, wanted[i].shape()), wanted[i].dtype());
  }
  return found;
}

}  // namespace lacuna::detail
