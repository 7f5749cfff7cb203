// Edge lists as other tools write them.

#include <unistd.h>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;

/// Each entry as "source>target=weight".
std::string listed(const CsrTensor& graph) {
  const Coo coo = to_coo(transpose(graph, 0, 1));
  std::string words;
  for (int64_t at = 0; at < coo.values.numel(); ++at) {
    words += printed(at == 0 ? "" : " ", coo.rows.to_vector<int64_t>()[at], '>', coo.columns.to_vector<int64_t>()[at],
                     '=', coo.values.to_vector<double>()[at]);
  }
  return words;
}

std::string edges(const std::string& text, const EdgeListOptions& options = {}) {
  return listed(load_edge_list(file_holding(text), options));
}

NamedGraph named(const std::string& text, const EdgeListOptions& options = {}) {
  return load_named_edge_list(file_holding(text), options);
}

TEST(EdgeListsOfOtherTools, RowNumbersAreNoNodes) {
  for (const char* text : {
           "\"\",\"V1\",\"V2\"\n\"1\",5,6\n\"2\",6,7\n",  // R's write.csv, write.csv2 and write.table
           "\"\";\"from\";\"to\"\n\"1\";5;6\n\"2\";6;7\n",
           "\"V1\" \"V2\"\n\"1\" 5 6\n\"2\" 6 7\n",
           "\"to\"\t\"from\"\n\"a\"\t6\t5\n\"b\"\t7\t6\n",
           ",0,1\n0,5,6\n1,6,7\n",  // pandas
           "\t0\t1\n0\t5\t6\n1\t6\t7\n",
           "\tsource\ttarget\n0\t5\t6\n1\t6\t7\n",
           ",u,v\n0,5,6\n1,6,7\n",
           ",Unnamed: 0,u,v\n0,0,5,6\n1,1,6,7\n",
       }) {
    EXPECT_EQ(edges(text), "5>6=1 6>7=1") << text;
  }
  EXPECT_EQ(edges(",0,1,2\n0,5.0,6.0,0.5\n"), "5>6=0.5");
  EXPECT_EQ(edges("\"\",\"V1\",\"V2\",\"V3\"\n\"1\",1e+05,6,2\n"), "100000>6=2");
  EXPECT_EQ(edges("\t0\t1\n\t5\t6\n"), "0>1=1 5>6=1");
  EXPECT_EQ(edges("0,1\n5,6\n", {.header = true}), "5>6=1");
  EXPECT_REFUSED(edges("V1 V2\n1 5 6\n2 6 7\n"), "line 1", "row numbers");
  EXPECT_REFUSED(edges("\"1\" 5 6\n"), "line 1", "name of the row");
  EXPECT_REFUSED(edges("id,u,v\n0,5,6\n"), "line 1", "\"id\" is out of place");
  EXPECT_EQ(edges("id,u,v\n0,5,6\n", {.columns = {"", "source", "target"}}), "5>6=1");
}

TEST(EdgeListsOfOtherTools, NoColumnIsGuessedAt) {
  EXPECT_EQ(edges("source,target,weights\n0,1,2.5\n"), "0>1=2.5");
  EXPECT_EQ(edges("source,target,value,weight\n0,1,7,2.5\n"), "0>1=2.5");
  EXPECT_EQ(edges("source,target,timestamp,relation\n0,1,1700000000,friend\n"), "0>1=1");
  EXPECT_EQ(edges("source,target,timestamp,weight\n0,1,1700000000,3\n"), "0>1=3");
  EXPECT_EQ(edges("# target source\n1 0\n"), "0>1=1");
  EXPECT_EQ(edges("# target source time\n1 0 1700000000\n"), "0>1=1");
  EXPECT_REFUSED(edges("u,v,year\n0,1,1999\n"), "\"year\" is out of place");
  EXPECT_EQ(edges("# source to target\n0 1 3\n"), "0>1=3");
  EXPECT_REFUSED(edges("source,target,cost\n0,1,\n1,2,3\n"), "line 3", "\"cost\" may be weights");
  EXPECT_EQ(edges("source,target,cost\n0,1,3\n", {.columns = {"source", "target", "weight"}}), "0>1=3");
  EXPECT_EQ(edges("source,target,cost\n0,1,3\n", {.columns = {"source", "target"}}), "0>1=1");
  EXPECT_EQ(edges("0,1,3,1700000000\n", {.columns = {"target", "source", "weight"}}), "1>0=3");
  EXPECT_REFUSED(edges("from,to,source\n0,1,3\n"), "line 1", "mean the same");
  EXPECT_REFUSED(edges("target,origin\n0,1\n"), "\"target\" is out of place");
  EXPECT_REFUSED(edges("weight,u,v\n3,0,1\n"), "\"weight\" is out of place");
  EXPECT_REFUSED(edges("u,v,a,b\n0,1,2,3\n"), "4 fields", "`columns`");
  EXPECT_REFUSED(edges("0 1\n", {.columns = {"source", "tagret"}}), "columns must hold");
}

TEST(EdgeListsOfOtherTools, NoLineIsDropped) {
  EXPECT_EQ(edges("color,source,target\n#ff0000,0,1\n# blue,7,8\n#123456,1,2\n%red,2,3\n"), "0>1=1 1>2=1 2>3=1");
  EXPECT_EQ(edges("label,source,target\nIssue #5,0,1 # why\n"), "0>1=1");
  EXPECT_EQ(edges("label\tsource\ttarget\tweight\n\t0\t1\t2\n"), "0>1=2");
  EXPECT_EQ(edges(",source,target\n0,0,1\n#1,7,8\n"), "0>1=1");
  EXPECT_EQ(edges("source,target\n0,1\n#7,8\n"), "0>1=1");
  for (const char* title :
       {"Exported in May 2024\n", "Edges from A to B\n", "Two nodes, and one edge\nsource target\n"}) {
    EXPECT_EQ(edges(title + "0 1\n"s), "0>1=1") << title;
  }
  EXPECT_REFUSED(edges("a1,b2\nb2,c3\n1,2\n"), "line 1", "an edge or a title");
  EXPECT_REFUSED(edges("alice,bob,3\n1,2,3\n"), "line 1", "load_named_edge_list");
  EXPECT_REFUSED(edges("NA,NA\n1,2\n"), "line 1", "the source cannot be");
  EXPECT_REFUSED(edges("Exported 2024\n0,1\n"), "line 1", "make a title a comment");
  EXPECT_REFUSED(edges("alice 2019\n1 2020\n"), "line 1", "make a title a comment");
  EXPECT_REFUSED(edges("x 0\n1 2\n"), "line 1", "the source cannot be");
  EXPECT_REFUSED(edges("source,target\nalice\n1,2\n"), "line 2", "alice");
  EXPECT_REFUSED(edges("source,target,label\n0,1,\"two\n2,3,lines\"\n"), "line 2", "quote");
  EXPECT_REFUSED(edges("%%MatrixMarket matrix coordinate real general\n2 2 1\n1 2 5\n"), "load_matrix_market");
}

TEST(EdgeListsOfOtherTools, NetworkX) {
  EXPECT_EQ(edges("0 1 {'weight': 2.5}\n1 2 {}\n"), "0>1=2.5 1>2=1");
  EXPECT_EQ(edges("0,1,{'note': 'a, b', 'weight': np.float64(2.5), 'time': 5}\n"), "0>1=2.5");
  EXPECT_EQ(edges("0 1 {'color': 'red'}\n"), "0>1=1");
  EXPECT_REFUSED(edges("0 1 {'at': {'weight': 8}}\n"), "line 1", "which of its attributes");
  EXPECT_REFUSED(edges("0 1 {}\n1 2 {'capacity': 3}\n"), "line 2", "which of its attributes", "`columns`");
  EXPECT_EQ(edges("1 2 {'capacity': 3}\n", {.columns = {"source", "target"}}), "1>2=1");
  EXPECT_REFUSED(edges("0 1 {'weight': None}\n"), "the weight cannot be \"None\"");
}

TEST(EdgeListsOfOtherTools, AFileThatCallsItselfUndirectedIsSo) {
  const std::string gephi =
      "Source,Target,Type,Id,Label,timeset,Weight\n0,1,Undirected,0,,,2.0\n1,2,Directed,1,,,3.0\n";
  EXPECT_EQ(edges(gephi), "0>1=2 1>0=2 1>2=3");
  EXPECT_EQ(edges(gephi, {.undirected = true}), "0>1=2 1>0=2 1>2=3 2>1=3");
  EXPECT_EQ(edges("# Undirected graph: g.txt\n# Nodes: 3 Edges: 2\n# FromNodeId\tToNodeId\n1\t2\n0\t1\n1\t0\n"),
            "0>1=1 1>0=1 1>2=1 2>1=1");
  EXPECT_EQ(edges("# Directed graph: g.txt\n# FromNodeId\tToNodeId\tSign\n0\t1\t-1\n"), "0>1=-1");
}

TEST(EdgeListsOfOtherTools, Konect) {
  const std::string rows = "% 2 2 2\n1 2 5 1700000000\n2 2 3 1700000001\n";
  EXPECT_EQ(edges("% asym positive\n" + rows, {.first_id = 1}), "0>1=5 1>1=3");
  EXPECT_EQ(edges("% sym positive\n" + rows, {.first_id = 1}), "0>1=5 1>0=5 1>1=3");
  EXPECT_EQ(edges("% sym positive\n" + rows, {.first_id = 1, .undirected = true}), "0>1=5 1>0=5 1>1=3");
  EXPECT_EQ(edges("% bip positive\n" + rows, {.first_id = 1}), "0>3=5 1>3=3 3>0=5 3>1=3");
  EXPECT_REFUSED(edges("% bip positive\n" + rows, {.nodes = 2, .first_id = 1}), "both sets");
}

TEST(EdgeListsOfOtherTools, KonectCountsFromOne) {
  for (const char* text :
       {"% asym unweighted\n1 2\n3 4\n", "% sym unweighted\n1 2\n3 4\n", "% bip unweighted\n1 1\n2 2\n"})
    EXPECT_EQ(load_edge_list(file_holding(text)).shape(), Shape(4, 4)) << text;
  EXPECT_EQ(edges("% asym unweighted\n1 2\n"), "0>1=1");
  EXPECT_EQ(edges("% asym unweighted\n0 2\n", {.first_id = 0}), "0>2=1");
  EXPECT_REFUSED(edges("% asym unweighted\n0 2\n"), "line 2", "must be from 1");
}

TEST(EdgeListsOfOtherTools, AnUndirectedEdgeThatIsListedBothWaysCountsOnce) {
  const std::string once = "0>1=2 1>0=2 1>2=3 2>1=3 2>2=4";
  EXPECT_EQ(edges("0 1 2\n1 2 3\n2 2 4\n1 0 2\n", {.undirected = true}), once);
  EXPECT_EQ(edges("0 1 1\n2 1 3\n2 2 4\n1 0 2\n0 1 1\n", {.undirected = true}), once);
  EXPECT_EQ(edges("% sym posweighted\n1 2 2\n2 3 3\n3 3 4\n2 1 2\n"), once);
  EXPECT_EQ(listed(named("a b 2\nb c 3\nc c 4\nb a 2\n", {.undirected = true}).edges), once);
  EXPECT_EQ(edges("Source,Target,Type\n0,1,Undirected\n1,0,Undirected\n1,0,Directed\n"), "0>1=1 1>0=2");
  EXPECT_EQ(edges("% sym positive\n1 2\n2 1\n"), "0>1=2 1>0=2");  // Two events.
  EXPECT_REFUSED(edges("1 2 5\n2 1 7\n", {.first_id = 1, .undirected = true}), "from 1 to 2 weigh 5", "weigh 7");
  EXPECT_REFUSED(named("a b 5\nb a 7\n", {.undirected = true}), "from \"a\" to \"b\"");
  const CsrTensor directed = load_edge_list(file_holding("0 1 5\n1 0 7\n"));
  EXPECT_EQ(listed(directed + transpose(directed, 0, 1)), "0>1=12 1>0=12");
}

TEST(EdgeListsOfOtherTools, ASeparatorInsideNamesIsNotGuessedAt) {
  for (const char* text : {"gi|123 gi|456\n", "gi|123 gi|456\ngi|456 gi|789\n", "gi|123,gi|456\n", "1,2 3,4\n3,4 5,6\n",
                           "a;1 b;2\n", "gi|a gi|b\ngi|1 gi|2\n", "sp|P1|X sp|P2|Y\n"})
    EXPECT_REFUSED(named(text), "`separator`");
  EXPECT_REFUSED(named("gi|1 gi|2 x\ngi|2 gi|3 y\n", {.columns = {"source", "target"}}), "`separator`");
  const auto chain = ElementsAre("gi|1", "gi|2", "gi|3");
  EXPECT_THAT(named("gi|1 gi|2\ngi|2 gi|3\n", {.separator = ' '}).names, chain);
  EXPECT_THAT(named("gi|1\tgi|2\ngi|2\tgi|3\n").names, chain);
  EXPECT_THAT(named("source target\ngi|1 gi|2\ngi|2 gi|3\n").names, chain);
  EXPECT_THAT(named("source,target\ngi|1,gi|2\ngi|2,gi|3\n").names, chain);
  for (const char* text : {"New York,San Jose\nSan Jose,Rome\n", "New York, San Jose\nSan Jose, Rome\n",
                           "New York;San Jose;0,5\nSan Jose;Rome;1,5\n"})
    EXPECT_THAT(named(text).names, ElementsAre("New York", "San Jose", "Rome")) << text;
  EXPECT_REFUSED(named("Rome\tOslo\nOslo\tRome\nNew York\t\n"), "line 3", "no tab");
}

TEST(EdgeListsOfOtherTools, ColumnNumbersAreNoEdge) {
  for (const char* text : {"0,1\nann,bob\n", "0 1\nann bob\n", "0,1,2\nann,bob,3\n", "0\t1\n5000\t9000\n"}) {
    EXPECT_REFUSED(named(text), "line 1", "pandas", "`header`");
    EXPECT_EQ(named(text, {.header = true}).names.size(), 2) << text;
    EXPECT_EQ(named(text, {.header = false}).names.size(), 4) << text;
  }
  EXPECT_REFUSED(edges("0,1,2\n5,6,0.5\n"), "line 1", "pandas");
  EXPECT_REFUSED(edges("0,1\n5.0,6.0\n"), "line 1", "pandas");
  EXPECT_EQ(edges("0,1\n1,2\n"), "0>1=1 1>2=1");
  EXPECT_EQ(edges("0 1 2\n1 2 0.5\n"), "0>1=2 1>2=0.5");
  EXPECT_EQ(edges("0,1\n0,1\n1,2\n", {.header = true}), "0>1=1 1>2=1");
}

TEST(EdgeListsOfOtherTools, FilesMayBeJoined) {
  const auto chain = ElementsAre("ann", "bob", "eve");
  const auto joined = [](const std::string& top) { return top + "ann,bob\n" + top + "bob,eve\n"; };
  for (const char* top : {"source,target\n", "\xef\xbb\xbfsource,target\r\n", "\xef\xbb\xbf", "# from,to\n"})
    EXPECT_THAT(named(joined(top)).names, chain) << top;
  for (const char* top : {"person,friend\n", "0,1\n"}) {
    EXPECT_REFUSED(named(joined(top)), "line 1", "`header`");
    EXPECT_THAT(named(joined(top), {.header = true}).names, chain) << top;
  }
  EXPECT_REFUSED(named("source,target\nann,bob\nTo,From\neve,bob\n"), "line 3", "another file");
  EXPECT_EQ(edges("u,v\n5,6\nu,v\n6,7\n"), "5>6=1 6>7=1");
  EXPECT_EQ(edges(",0,1\n0,5,6\n,0,1\n0,6,7\n"), "5>6=1 6>7=1");
}

TEST(EdgeListsOfOtherTools, NodesWithNames) {
  for (const char* text : {
           "ann bob {'weight': 2}\nbob eve {}\n",
           ",source,target,weight\n0,ann,bob,2\n1,bob,eve,1\n",
           "\"V1\" \"V2\" \"V3\"\n\"1\" \"ann\" \"bob\" 2\n\"2\" \"bob\" \"eve\" 1\n",
           "My friends\nSource,Target,Type,Weight\nann,bob,Directed,2\nbob,eve,Directed,1\n",
           "person,friend,calls\nann,bob,2\nbob,eve,1\n",
           "#source target weight\nann bob 2\n# eve ann 9\nbob eve 1\n",
       }) {
    const NamedGraph graph = named(text);
    EXPECT_EQ(listed(graph.edges), "0>1=2 1>2=1") << text;
    EXPECT_THAT(graph.names, ElementsAre("ann", "bob", "eve")) << text;
  }
  EXPECT_THAT(named("ann bob\nbob eve\n").names, ElementsAre("ann", "bob", "eve"));
  EXPECT_THAT(named("from,to\n#c++,\"Li, \"\"Al\"\"\"\n").names, ElementsAre("#c++", "Li, \"Al\""));
  EXPECT_THAT(named("116374117927631468606\t007\n7\t007\n").names, ElementsAre("116374117927631468606", "007", "7"));
  EXPECT_THAT(named("\xff\xfe\xe9\0 \0\xe8\0"s, {.header = false}).names, ElementsAre("é", "è"));
  EXPECT_REFUSED(named("person,friend\nann,bob\n"), "line 1", "a header or an edge");
  EXPECT_THAT(named("person,friend\nann,bob\n", {.header = true}).names, ElementsAre("ann", "bob"));
  EXPECT_REFUSED(named("#c++ #go\nann bob\nbob eve\n"), "line 1", "a comment or an edge");
  EXPECT_REFUSED(named("eve\nann bob\nbob ann\n"), "line 1", "the target is missing");
  EXPECT_REFUSED(named("from,to\nann,\n"), "line 2", "the target is missing");
  EXPECT_REFUSED(named("a b 1\n", {.first_id = 1}), "do not apply");
}

TEST(TextFiles, MayBeGzipped) {
  // Of "0 1\n1 2\n".
  const std::string packed =
      "\x1f\x8b\x08\x00\x00\x00\x00\x00\x02\x03\x33\x50\x30\xe4\x32\x54\x30\xe2\x02\x00\x6a\x1d\xbb\xd7\x08\x00\x00\x00"s;
  EXPECT_EQ(edges(packed), "0>1=1 1>2=1");
  EXPECT_EQ(edges(packed + packed), "0>1=2 1>2=2");
  EXPECT_REFUSED(edges(packed.substr(0, packed.size() - 4)), "given", "unexpected end");
  EXPECT_REFUSED(edges(std::string(packed).replace(packed.size() - 8, 1, "?")), "given", "data check");
}

TEST(TextFiles, OtherArchivesAreNoEmptyGraph) {
  for (const std::string& start : {"BZh91AY&SY\xc1"s, "\xfd\x37zXZ\0"s})
    EXPECT_REFUSED(edges(start, {.nodes = 3}), "unpack it first");
  EXPECT_REFUSED(edges("edges.txt\0\0\0ustar\0"s, {.nodes = 3}), "no line holds an edge");
}

TEST(TextFiles, AreLoadedAsUtf8) {
  for (const std::string& saved : {"é\r\n"s, "\xef\xbb\xbfé\r\n"s, "\xff\xfe\xe9\0\r\0\n\0"s})
    EXPECT_EQ(load_text(file_holding(saved)), "é\r\n");
  EXPECT_EQ(load_text(file_holding("")), "");
  EXPECT_REFUSED(load_text(file_holding("caf\xe9 au lait")), "given", "not UTF-8: see byte 3");
}

TEST(TextFiles, ALookAlikeCharacterIsNamedAsTheCause) {
  EXPECT_REFUSED(edges("0 1 \u22124.25\n"), "line 1", "not plain ASCII");
}

TEST(TextFiles, MayBePipes) {
  const auto through_pipe = [](const std::string& text, const auto& load) {
    std::array<int, 2> ends{};
    EXPECT_EQ(pipe(ends.data()), 0);
    EXPECT_EQ(write(ends[1], text.data(), text.size()), std::ssize(text));
    close(ends[1]);
    std::string found = listed(load(printed("/dev/fd/", ends[0])));
    close(ends[0]);
    return found;
  };
  EXPECT_EQ(through_pipe("0 1\n", [](const std::string& path) { return load_edge_list(path); }), "0>1=1");
  EXPECT_EQ(through_pipe("%%MatrixMarket matrix coordinate real general\n2 2 1\n2 1 5\n",
                         [](const std::string& path) { return load_matrix_market(path); }),
            "0>1=5");
  EXPECT_REFUSED(load_edge_list(fresh_folder()), "directory");
  EXPECT_REFUSED(load_edge_list(fresh_folder() / "missing"), "missing", "No such file");
}

}  // namespace
}  // namespace lacuna::test
