#include "lacuna/ops/fuse/cpu/pieces.h"

#include <bit>
#include <optional>

namespace lacuna::detail::fusion {
namespace {

using Kind = Instruction::Kind;

bool goes_by_column(const Instruction& window) {
  const Shape& strides = window.at.strides;
  return window.kind == Kind::inside && strides[-1] == 1 && std::ranges::count(strides, 0) + 1 == std::ssize(strides);
}

Kernel piece_of(Kernel kernel, int64_t begin, int64_t end) {
  std::vector<Instruction>& body = kernel.body;
  kernel.sizes[-1] = kernel.columns = end - begin;
  std::vector<std::optional<bool>> known(body.size());
  std::vector<int> same_as(body.size());
  for (int i = 0; i < std::ssize(body); ++i) {
    Instruction& own = body[same_as[i] = i];
    if (!own.at.strides.empty()) own.at.offset += begin * own.at.strides[-1];
    for (int& input : own.inputs) input = input == kNone ? kNone : same_as[input];
    if (own.mask != kNone && known[own.mask] == true) own.mask = kNone;
    const int first = own.inputs[0];
    if ((own.mask != kNone && known[own.mask] == false) ||
        (goes_by_column(own) && (own.at.offset < 0 || own.at.offset >= own.size))) {
      known[i] = false, own = {.kind = Kind::number, .dtype = own.dtype, .per_row = own.per_row};
    } else if (goes_by_column(own) && own.mask == kNone) {
      known[i] = true, own = {.kind = Kind::number, .dtype = own.dtype, .bits = std::bit_cast<uint32_t>(1.0F)};
    } else if (own.kind == Kind::convert) {
      known[i] = known[first];
    } else if (own.kind == Kind::apply && own.formula == Formula::where && known[first].has_value()) {
      same_as[i] = own.inputs[known[first] == true ? 1 : 2];
    } else if (own.kind == Kind::store && body[first].kind == Kind::convert && body[first].dtype == own.dtype) {
      own.inputs[0] = body[first].inputs[0];
    }
  }
  return kernel;
}

}  // namespace

std::vector<Kernel> cut_at_joins(const Kernel& kernel) {
  constexpr int64_t kNarrowest = 128, kLeastElements = 1 << 15;
  if (kernel.sizes.numel() < kLeastElements || kernel.has(Kind::reduce) || kernel.has(Kind::accumulate)) return {};
  std::vector<int64_t> cuts{0, kernel.columns};
  for (const Instruction& window : kernel.body) {
    if (!goes_by_column(window)) continue;
    for (const int64_t edge : {int64_t{0}, window.size})
      cuts.push_back(std::clamp<int64_t>(edge - window.at.offset, 0, kernel.columns));
  }
  std::ranges::sort(cuts);
  cuts.erase(std::ranges::unique(cuts).begin(), cuts.end());
  const auto is_narrow = [](int64_t begin, int64_t end) { return end - begin < kNarrowest; };
  if (cuts.size() == 2 || std::ranges::adjacent_find(cuts, is_narrow) != cuts.end()) return {};
  std::vector<Kernel> pieces;
  for (std::size_t i = 1; i < cuts.size(); ++i) pieces.push_back(piece_of(kernel, cuts[i - 1], cuts[i]));
  return pieces;
}

}  // namespace lacuna::detail::fusion
