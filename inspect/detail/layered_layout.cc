#include "lacuna/inspect/detail/layered_layout.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

namespace lacuna::detail {
namespace {

constexpr double kSpacing = 16, kLeastGap = 22, kMostGap = 70;

/// A node, or the lane by which a node's arrows pass through a later layer.
struct Item {
  Span size = {};
  /// The items of the next layer that it leads to, and how far from their middle it arrives.
  std::vector<std::pair<std::size_t, double>> readers = {};
  Span centre = {};
};

/// Puts each item as near to its readers as the others allow: those that would overlap move as one block.
void place_across(std::vector<Item>& items, std::vector<std::size_t> layer) {
  for (const std::size_t at : layer) {
    Item& item = items[at];
    for (const auto& [reader, port] : item.readers)
      item.centre.across += (items[reader].centre.across + port) / static_cast<double>(item.readers.size());
  }
  std::ranges::stable_sort(layer, {}, [&](std::size_t at) { return items[at].centre.across; });
  struct Block {
    double shift, count;
  };
  std::vector<Block> blocks;
  double end = 0;
  for (const std::size_t at : layer) {
    const double packed = end + items[at].size.across / 2;
    end += items[at].size.across + kSpacing;
    Block block{std::exchange(items[at].centre.across, packed) - packed, 1};
    for (; !blocks.empty() && blocks.back().shift > block.shift; blocks.pop_back()) {
      const auto [shift, count] = blocks.back();
      block = {(shift * count + block.shift * block.count) / (count + block.count), count + block.count};
    }
    blocks.push_back(block);
  }
  auto next = layer.begin();
  for (const auto [shift, count] : blocks) {
    for (int i = 0; i < count; ++i) items[*next++].centre.across += shift;
  }
}

}  // namespace

Layout layered_layout(const std::vector<LayoutNode>& nodes) {
  std::vector<Item> items;
  std::map<std::size_t, std::vector<std::size_t>> layers;
  for (const LayoutNode& node : nodes) {
    layers[node.layer].push_back(items.size());
    items.push_back({node.size});
  }
  std::map<std::pair<std::size_t, std::size_t>, std::size_t> lanes;  // By node and layer.
  for (std::size_t reader = 0; reader < nodes.size(); ++reader) {
    const auto& [size, own_layer, inputs] = nodes[reader];
    const auto count = static_cast<double>(inputs.size());
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      std::pair next(reader, (static_cast<double>(i) - (count - 1) / 2) * std::min(12.0, size.across / (count + 1)));
      bool has_joined_a_lane = false;
      for (auto layer = layers.upper_bound(own_layer); !has_joined_a_lane && layer->first < nodes[inputs[i]].layer;
           ++layer) {
        const auto [lane, is_new] = lanes.try_emplace({inputs[i], layer->first}, items.size());
        if (is_new) layer->second.push_back(items.size());
        if (is_new) items.emplace_back();
        items[lane->second].readers.push_back(std::exchange(next, {lane->second, 0}));
        has_joined_a_lane = !is_new;
      }
      if (!has_joined_a_lane) items[inputs[i]].readers.push_back(next);
    }
  }

  // Layers are placed from the arrows' end, at negative distances, and everything is moved into view afterwards.
  Layout layout;
  double front = 0, low = 0, high = 0;
  for (const auto& [number, layer] : layers) {
    place_across(items, layer);
    double depth = 0, gap = 0;
    for (const std::size_t at : layer) {
      const auto& [size, readers, centre] = items[at];
      depth = std::max(depth, size.along);
      low = std::min(low, centre.across - size.across / 2);
      high = std::max(high, centre.across + size.across / 2);
      for (const auto& [reader, port] : readers)
        gap = std::max(gap, std::min(kLeastGap + std::abs(items[reader].centre.across - centre.across) / 6, kMostGap));
    }
    for (const std::size_t at : layer) {
      Span& centre = items[at].centre;
      centre.along = front - gap - depth / 2;
      for (const auto& [reader, port] : items[at].readers) {
        const Item& end = items[reader];
        const Span to{end.centre.along - end.size.along / 2, end.centre.across + port};
        layout.links.push_back(
            {centre, to, front - gap, front, reader < nodes.size() ? std::optional(reader) : std::nullopt});
      }
    }
    front -= gap + depth;
  }
  layout.size = {-front, high - low};
  const auto in_view = [&](Span point) { return Span{point.along - front, point.across - low}; };
  for (std::size_t i = 0; i < nodes.size(); ++i) layout.centres.push_back(in_view(items[i].centre));
  for (Layout::Link& link : layout.links)
    link = {in_view(link.from), in_view(link.to), link.bend_begin - front, link.bend_end - front, link.node};
  return layout;
}

}  // namespace lacuna::detail
