#include "lacuna/engine/detail/cuts.h"

#include <algorithm>
#include <array>
#include <ostream>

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

std::shared_ptr<const Cuts> cuts_of(TensorList inputs) {
  std::shared_ptr<const Cuts> all;
  for (const Tensor& input : inputs) {
    if (!input.defined() || impl(input).cuts == nullptr || impl(input).cuts == all) continue;
    if (all == nullptr) {
      all = impl(input).cuts;
    } else {
      for (const Cut& cut : impl(input).cuts->places) all = with_cut(std::move(all), cut);
    }
  }
  return all;
}

std::ostream& operator<<(std::ostream& stream, const Cut& cut) {
  constexpr std::array kNames{"a detach()", "the NoGrad scope", "a conversion to whole numbers"};
  return stream << kNames.at(static_cast<std::size_t>(cut.kind)) << " at " << cut.location;
}

}  // namespace lacuna::detail
