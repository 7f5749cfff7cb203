#include "lacuna/distributed/detail/inventory.h"

#include <iomanip>
#include <locale>
#include <sstream>
#include <string_view>

#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

std::string listing_of(const TensorMap& tensors) {
  std::ostringstream listing;
  listing.imbue(std::locale::classic());
  for (const auto& [name, x] : tensors) {
    require_defined(x, name.c_str());
    const Tensor host = packed(x, {x.dtype(), Device::cpu()});
    const std::string_view bytes(elements<char>(host), x.numel() * element_size(x.dtype()));
    listing << std::quoted(name) << ' ' << std::hash<std::string_view>()(bytes) << ' ' << static_cast<int>(x.dtype())
            << ' ' << x.dim() << ' ';
    for (const std::int64_t size : x.shape()) listing << size << ' ';
  }
  return listing.str();
}

Inventory inventory_in(const std::string& words) {
  std::istringstream listing(words);
  listing.imbue(std::locale::classic());
  Inventory inventory;
  std::string name;
  std::size_t hash = 0, dims = 0;
  for (int dtype = 0; listing >> std::quoted(name) >> hash >> dtype >> dims;) {
    std::vector<std::int64_t> sizes(dims);
    for (std::int64_t& size : sizes) listing >> size;
    inventory.emplace(name, TensorSummary{static_cast<DType>(dtype), sizes, hash});
  }
  return inventory;
}

}  // namespace

std::vector<Inventory> inventories(Communicator& ranks, const std::function<TensorMap()>& own) {
  if (ranks.size == 1) return {Inventory()};
  std::string listing;
  ranks.share_failure([&] { listing = listing_of(own()); });
  std::vector<Inventory> all;
  for (const std::string& words : ranks.gathered_words(listing)) all.push_back(inventory_in(words));
  return all;
}

std::set<std::string> differences(const Inventory& a, const Inventory& b) {
  std::set<std::string> names;
  for (const Inventory* each : {&a, &b}) {
    for (const auto& [name, summary] : *each) {
      if (!a.contains(name) || !b.contains(name) || a.at(name) != b.at(name)) names.insert(name);
    }
  }
  return names;
}

}  // namespace lacuna::detail
