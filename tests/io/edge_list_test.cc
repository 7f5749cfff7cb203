#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using namespace std::string_literals;

Tensor read_edges(const std::string& text, const EdgeListOptions& options = {}) {
  return to_dense(load_edge_list(file_holding(text), options));
}

TEST(EdgeLists, TheRowIsTheTarget) {
  EXPECT_CLOSE(read_edges("0 1\n0 1\n1 1\n"), {0, 0, 2, 1});
  EXPECT_CLOSE(read_edges("1 2 5\n2 2 3\n", {.first_id = 1, .undirected = true}), {0, 5, 5, 3});
  EXPECT_EQ(load_edge_list(file_holding("0 1"), {.nodes = 5}).shape(), Shape(5, 5));
  EXPECT_CLOSE(read_edges("source,target\n", {.nodes = 1}), std::vector{0.0});
}

TEST(EdgeLists, EveryWayOfSavingGivesTheCleanResult) {
  for (const std::string& text : {
           "0,1,0.5\n1,0,2\n"s,
           "0;1;0,5\r\n;;\r\n1;0;2;\r\n"s,
           "0\t1\t0,5\r1\t0\t2"s,
           "0|1|.5\n1|0|2"s,
           "# FromNodeId\tToNodeId\n% more\n// more\n  0   1 0,5 # why\n\n1\t0 2\n"s,
           "\xef\xbb\xbfsource, target, weight\n0, 1, 0.5\n1, 0, 2\n"s,
           "sep=;\nEdges of 2 nodes, as exported\n\nnode 1;node 2;cost\n0;1;0.5\n1;0;2\n"s,
           "\"Weight\",\"Target ID\",\"Source ID\",\"Label\"\n\"0,5\",\"1\",\"0\",\"a, b\"\n2,0,1,\n"s,
           ",src,dst,weight\n7,0,1,0.5\n8,1,0,2\n"s,
           "0.000000000000000000e+00 1.000000000000000000e+00 5.0D-1\n1.0 0.0 +2\n"s,
           "\xff\xfe"
           "0\0,\0001\0,\0.\0005\0\n\0001\0,\0000\0,\0002\0"s,
       }) {
    EXPECT_CLOSE(read_edges(text), {0, 2, 0.5, 0}) << text;
  }
}

TEST(EdgeLists, WhatIsAmbiguousOrBrokenNamesItsLine) {
  EXPECT_REFUSED(read_edges("0 1\n1 x\n"), "given", "line 2", "the target cannot be \"x\"");
  EXPECT_REFUSED(read_edges("0,x\n1,2\n"), "line 1", "the target");
  EXPECT_REFUSED(read_edges("x,0\n1,2\n"), "line 1", "the source");
  EXPECT_REFUSED(read_edges("0,1\n#N/A,2\n"), "line 2", "#N/A");
  EXPECT_REFUSED(read_edges("0 1\n1 0 3\n"), "line 2", "3 fields");
  EXPECT_REFUSED(read_edges("0 1 3\n1 0\n"), "line 2", "the weight is missing");
  EXPECT_REFUSED(read_edges("0 1 3 1700000000\n"), "line 1", "add a header");
  EXPECT_REFUSED(read_edges("0;1;1,234\n"), "line 1", "may group thousands");
  EXPECT_REFUSED(read_edges("0;1.000\n"), "line 1", "ambiguous");
  EXPECT_REFUSED(read_edges("0 1.5\n"), "the target cannot be");
  EXPECT_REFUSED(read_edges("0 -1\n"), "the target is -1");
  EXPECT_REFUSED(read_edges("0 3\n", {.nodes = 3}), "must be from 0 to 2");
  EXPECT_REFUSED(read_edges("alice bob\nbob carol\n", {.nodes = 3}), "number the nodes");
  EXPECT_REFUSED(read_edges(""), "no line holds an edge");
  EXPECT_REFUSED(read_edges("PK\x03\x04\x14\xb7"), "compressed");
  EXPECT_REFUSED(read_edges("\xff\xfe\n"), "not UTF-16: see byte 2");
  EXPECT_REFUSED(read_edges("0 1 9007199254740993\n", {.values = DType::i64}), "exactly");
}

TEST(TextFiles, ClaimsAreCheckedAgainstTheMemoryLimit) {
  const int64_t limit = memory_limit();
  set_memory_limit(memory_stats().allocated + (1 << 20));
  EXPECT_REFUSED(read_edges("0 2000000000\n"), "given", "memory limit");
  EXPECT_REFUSED(load_matrix_market(file_holding("%%MatrixMarket matrix coordinate real general\n2000000000 1 0\n")),
                 "given", "memory limit");
  set_memory_limit(limit);
}

TEST(TextFiles, NumbersMayBeOfAnyLength) {
  const auto weight = [](const std::string& word) {
    return read_edges("0 0 " + word, {.values = DType::f64}).item<double>();
  };
  EXPECT_EQ(weight("0." + std::string(5000, '0') + "1"), 0);
  EXPECT_EQ(weight("1" + std::string(400, '0') + "e-400"), 1);
  EXPECT_EQ(weight("1.5-100"), 1.5e-100);
  EXPECT_EQ(weight("2.5Q+1"), 25);
  EXPECT_REFUSED(weight("1" + std::string(400, '0') + "e-1"), "too large");
  EXPECT_REFUSED(weight("12-100"), "cannot be");
}

}  // namespace
}  // namespace lacuna::test
