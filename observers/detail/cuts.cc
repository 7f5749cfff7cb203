#include "lacuna/observers/detail/cuts.h"

#include <algorithm>
#include <array>
#include <ostream>

#include "lacuna/engine/detail/thread_modes.h"
#include "lacuna/tensor/detail/tensor_impl.h"

namespace lacuna::detail {

std::shared_ptr<const Cuts> with_cut(std::shared_ptr<const Cuts> cuts, const Cut& cut) {
  constexpr std::size_t kMostPlaces = 16;
  const auto is_there = [&](const Cut& other) {
    return other.kind == cut.kind && other.location.file == cut.location.file &&
           other.location.line == cut.location.line;
  };
  const auto covers = [&](const Cut& other) { return is_there(other) && (cut.leaves & ~other.leaves) == 0; };
  if (cuts != nullptr && std::ranges::any_of(cuts->places, covers)) return cuts;

  std::vector<Cut> places = cuts == nullptr ? std::vector<Cut>() : cuts->places;
  if (const auto known = std::ranges::find_if(places, is_there); known != places.end()) {
    known->leaves |= cut.leaves;
  } else {
    if (places.size() == kMostPlaces) places.erase(places.begin());
    places.push_back(cut);
  }
  return std::make_shared<const Cuts>(Cuts{std::move(places)});
}

void pass_on_cuts(std::span<Tensor> outs, TensorList inputs, bool is_recorded) {
  std::shared_ptr<const Cuts> cuts;
  uint64_t leaves = 0;
  for (const Tensor& input : inputs) {
    if (!input.defined()) continue;
    const TensorImpl& x = impl(input);
    if (x.slot != nullptr) leaves |= x.slot->leaves;
    if (x.cuts == nullptr || x.cuts == cuts) continue;
    if (cuts == nullptr) {
      cuts = x.cuts;
    } else {
      for (const Cut& cut : x.cuts->places) cuts = with_cut(std::move(cuts), cut);
    }
  }
  if (!is_recorded && leaves != 0) {
    cuts =
        with_cut(std::move(cuts), is_grad_enabled() ? Cut{CutKind::conversion, current_call().location, leaves}
                                                    : Cut{CutKind::no_grad, thread_modes().grad_mode_location, leaves});
  }
  for (Tensor& out : outs) {
    TensorImpl& result = impl(out);
    if (is_recorded && result.slot != nullptr) {
      result.slot->leaves = leaves;
      result.cuts = cuts;
    } else if (cuts != nullptr && result.slot == nullptr) {
      unshared(out).cuts = cuts;
    }
  }
}

std::ostream& operator<<(std::ostream& stream, const Cut& cut) {
  constexpr std::array kNames{"a detach()", "the NoGrad scope", "a conversion to whole numbers"};
  return stream << kNames.at(static_cast<std::size_t>(cut.kind)) << " at " << cut.location;
}

}  // namespace lacuna::detail
