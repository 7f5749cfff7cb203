#pragma once

#include <lacuna/lacuna.h>

#include <filesystem>

namespace graph_attention {

using namespace lacuna;

/// A graph whose nodes are to be classified, given the labels of a few.
struct Dataset {
  Pattern edges;       // [nodes, nodes], in both directions and with self-loops.
  CsrTensor features;  // [nodes, features], each row scaled so that its magnitudes add up to 1.
  Tensor labels;       // -1 where it is unknown.
  std::int64_t classes;
  Tensor train, validation, test;  // The numbers of labelled nodes. There may be none to test on.
};

/// Reads adjacency.mtx, features.mtx, labels.npy, train.npy, val.npy, and test.npy if it is there.
Dataset load_dataset(const std::filesystem::path& folder, Device device);

/// A made-up citation graph: nodes mostly link within their class, and lean towards its words.
Dataset generate_dataset(Device device);

}  // namespace graph_attention
