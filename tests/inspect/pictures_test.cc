#include <algorithm>
#include <fstream>

#include "lacuna/inspect/detail/layered_layout.h"
#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

LACUNA_DEVICE_SUITE(Seeing);

TEST_P(Seeing, ATapeStepsWithoutChangingAnything) {
  const Tensor x = learnable({3}), h = x * 2, loss = h * h + x;
  Tape tape(loss, {{"x", x}, {"h", h}, {"elsewhere", learnable({1})}});
  EXPECT_THAT(printed(tape), testing::ContainsRegex("1 +mul +h, h +.1. +8"));
  EXPECT_EQ(tape.step().value_or(TapeStep()).entry, 2);
  EXPECT_CLOSE(tape.grad(x), {1});
  EXPECT_FALSE(tape.grad(h).defined());
  const TapeStep square = tape.step().value_or(TapeStep());
  EXPECT_CLOSE(square.received.at(0), {1});
  EXPECT_CLOSE(square.passed.at(1), {6});
  EXPECT_CLOSE(tape.grad(h), {12});
  EXPECT_TRUE(tape.step());
  EXPECT_FALSE(tape.step());
  EXPECT_CLOSE(tape.grad(x), {25});
  EXPECT_FALSE(x.grad().defined());

  tape.rewind(constant({2}));
  tape.step();
  EXPECT_CLOSE(tape.grad(x), {2});
  backward(loss);
  EXPECT_REFUSED(tape.step(), "an earlier walk has freed");
  EXPECT_REFUSED(tape[3], "out of range");
}

TEST_P(Seeing, KeptValuesIncludeConstants) {
  const Tensor x = learnable({3}), shift = constant({4});
  EXPECT_FALSE(Tape((x + shift) + 1).tensors().at(1).value.defined());
  const KeepValues keep;
  Tape tape((shift + x) + 1, {{"shift", shift}});
  EXPECT_EQ(tape.tensors().at(tape[0].inputs.at(0)).name, "shift");
  EXPECT_CLOSE(tape.tensors().at(tape[0].outputs.at(0)).value, {7});
  tape.step();
  const TapeStep step = tape.step().value_or(TapeStep());
  EXPECT_FALSE(step.passed.at(0).defined());
  EXPECT_CLOSE(step.passed.at(1), {1});
}

TEST_P(Seeing, APageShowsKernelsPatternsAndWeights) {
  const Tensor x = randn({1, 2, 6, 2, 4}, device()).requires_grad(true), head = select(select(x, 0, 0), 2, 0);
  const Pattern pattern = patterns::causal(6);
  const Tensor loss = sum(attention(head, head, head, pattern, {.kernel = AttentionKernel::rows})) +
                      sum(evoformer_attention(x, x, x)) + sum(spmm(softmax(sddmm(head, head, pattern)), head));
  const Tape tape(loss);
  EXPECT_THAT(printed(tape), testing::ContainsRegex("attention .* rows "));
  EXPECT_THAT(to_html(tape), AllOf(HasSubstr("[6, 6], 21 entries"), HasSubstr("[2, 6, 6], 21 entries"),
                                   HasSubstr("[1, 2, 2, 6, 6], 36 entries"), HasSubstr("grad  norm")));
  backward(loss);
  EXPECT_THAT(to_html(tape), AllOf(HasSubstr("has freed this tape"), Not(HasSubstr("grad  "))));
}

TEST_P(Seeing, PicturesShowValuesSignedGradientsAndUpstreamTimesLocal) {
  const KeepValues keep;
  const Tensor x = learnable({3}, {}), a = constant({-5}, {}), y = a * (x * x) + relu(x - x) * exp(x - x);
  int hook_calls = 0;
  register_hook(y, [&](const Tensor& /*gradient*/) { ++hook_calls; });
  const Tape tape(y, {{"x", x}, {"a", a}});
  for (const std::string& picture : {to_svg(tape), to_dot(tape), to_html(tape)}) {
    // The last has an upstream gradient of 0, from which the local derivative cannot be worked out.
    for (const char* part : {"value 3", "grad  -30", "value -5", "1 × -5 = -5", "-5 × 3 = -15", "0 × 1 = 0"})
      EXPECT_THAT(picture, HasSubstr(part));
  }
  EXPECT_EQ(hook_calls, 3);
  EXPECT_FALSE(x.grad().defined());
  EXPECT_THAT(to_svg(tape, {.seed = constant({2}, {})}), HasSubstr("grad  -60"));
  EXPECT_THAT(to_svg(tape, {.gradients = false}), AllOf(HasSubstr("value 3"), Not(HasSubstr("grad"))));
  EXPECT_REFUSED(to_svg(tape, {.seed = constant({1, 2})}), "to_svg", "the seed is [2]");
  for (const Tensor& out : {x + 7.5, x - 7.5, x * 7.5, x / 7.5, 7.5 - x, 7.5 / x, pow(x, 7.5)})
    EXPECT_THAT(to_dot(Tape(out)), HasSubstr("label=\"7.5"));
}

TEST_P(Seeing, SmallMatricesAppearAsMatrices) {
  const KeepValues keep;
  const Tensor w = learnable({1, -2, 0.5, 3}, {2, 2}), x = constant({2, 1}, {1, 2});
  const Tape tape(sum(relu(matmul(x, w))));
  EXPECT_THAT(to_dot(tape), HasSubstr(R"(value [  1  -2]\l      [0.5   3]\lgrad  [2  0]\l      [1  0]\l)"));
  EXPECT_THAT(to_html(tape), AllOf(HasSubstr("[2  0  1  0]\n[0  2  0  1]\n</pre><figcaption>local Jacobian"),
                                   HasSubstr("[1  0]\n</pre><figcaption>local, element by element")));
}

TEST_P(Seeing, ATransformerFoldsByModule) {
  nn::ModuleList<nn::TransformerBlock> blocks;
  TensorMap names;
  Tensor h = randn({7, 8}, device());
  for (int i = 0; i < 2; ++i) {
    blocks.emplace_back(8, 2, nn::TransformerBlockOptions{.dropout = 0.1}).to(device());
    h = blocks[i](h, patterns::causal(7));
  }
  for (const auto& [name, parameter] : blocks.parameters()) names["blocks." + name] = parameter;
  const Tensor loss = mean(h);
  const auto box = [](const std::string& title) { return HasSubstr("label=\"" + title + "\\n"); };
  const Tape tape(loss, names);
  EXPECT_THAT(to_dot(tape), AllOf(box("blocks.0"), box("blocks.1"), box("mean"), Not(box("add")), Not(box("linear")),
                                  testing::ContainsRegex("mlp.fc1.weight .32, 8. +grad norm 0")));
  EXPECT_THAT(to_dot(tape, {.module_depth = 2}),
              AllOf(box("blocks.1.self_attn"), box("blocks.0.mlp"), box("add"), Not(box("gelu"))));
  EXPECT_THAT(to_dot(tape, {.module_depth = 0}), AllOf(box("gelu"), box("blocks.0.norm1.bias [8]")));
  EXPECT_THAT(to_html(tape), AllOf(HasSubstr("[7, 7], 28 entries"), HasSubstr("data-title='blocks.1'"),
                                   HasSubstr("data-title='blocks.0.self_attn'"), HasSubstr(">gelu<")));
  EXPECT_THAT(printed(tape), testing::ContainsRegex("attention +q#[0-9]+, k#[0-9]+, v#[0-9]+ "));
  EXPECT_REFUSED(to_svg(tape, {.module_depth = -1}), "module_depth");
}

TEST_P(Seeing, PicturesMarkWhereGradientsAreCutZeroOrNan) {
  const KeepValues keep;
  const Tensor a = learnable({1}), b = learnable({-1}), c = learnable({0});
  const Tape tape(a * detach(a) + relu(b) + sqrt(c), {{"b", b}});
  EXPECT_THAT(to_dot(tape),
              AllOf(HasSubstr("mul\\na way back is cut"), HasSubstr("cut off by detach()"),
                    HasSubstr(printed("a detach() at ", __FILE__)), HasSubstr("relu\\nonly zeros go back"),
                    HasSubstr("b [1]\\nvalue [-1]\\lgets no gradient"), HasSubstr("sqrt\\nNaN or infinity")));
  EXPECT_THAT(to_dot(Tape(a * a)), AllOf(Not(HasSubstr("cut")), Not(HasSubstr("zeros")), Not(HasSubstr("NaN"))));
}

TEST_P(Seeing, PicturesSurviveCheckpointsWideOpsAndAFailingPass) {
  const Tensor x = learnable({1, 2}), h = x * 2;
  const Tensor again = checkpoint([](const Tensors& in) { return exp(in[0] - 2) * in[0]; }, {split(h, 1)[0]});
  const Tape tape(sum(cat(Tensors(1000, again))) + sum(slice(h * h, 0, 0, 0)));
  EXPECT_THAT(to_svg(tape), AllOf(HasSubstr("976 more tensors are not shown"), HasSubstr("grad  [6000  0]")));
  h += 1;
  EXPECT_THAT(to_html(tape), AllOf(HasSubstr("The backward pass fails"), HasSubstr("changed in place")));
}

TEST(TapePictures, NoBoxOverlapsAnotherOrAnArrow) {
  const auto below = [](std::size_t end) { return randint(0, static_cast<int64_t>(end), {}).item<int64_t>(); };
  for (int round = 0; round < 50; ++round) {
    std::vector<detail::LayoutNode> nodes;
    std::size_t arrows = 0;
    for (std::size_t i = 0; i < 30; ++i) {
      nodes.push_back({{20.0 + below(80), 20.0 + below(80)}, 10 - i / 3, {}});
      for (int64_t count = i < 3 ? 0 : below(4); count > 0; --count, ++arrows)
        nodes[i].inputs.push_back(below(i / 3 * 3));
    }
    const detail::Layout layout = detail::layered_layout(nodes);
    EXPECT_EQ(std::ranges::count_if(layout.links, [](const auto& link) { return link.node.has_value(); }), arrows);
    const auto covers = [&](std::size_t i, detail::Span point, detail::Span size) {
      return 2 * std::abs(layout.centres[i].along - point.along) < nodes[i].size.along + size.along &&
             2 * std::abs(layout.centres[i].across - point.across) < nodes[i].size.across + size.across;
    };
    for (std::size_t i = 0; i < nodes.size(); ++i) {
      for (std::size_t j = 0; j < i; ++j) ASSERT_FALSE(covers(i, layout.centres[j], nodes[j].size));
      for (const detail::Layout::Link& link : layout.links) ASSERT_FALSE(!link.node && covers(i, link.to, {}));
    }
  }
}

TEST(TapePictures, NamesStayText) {
  const std::string name = "</script><b x='\"'>\\N&amp;\n\xff";
  const Tensor x = ones({2}).requires_grad(true);
  const Tape tape(record(name, x * 1, {x}, {}, [](const RuleContext& c) { return Tensors{c.grad}; }), {{name, x}});
  for (const std::string& markup : {to_html(tape), to_svg(tape)}) {
    EXPECT_THAT(markup, AllOf(Not(HasSubstr("<b ")), Not(HasSubstr("\xff")),
                              HasSubstr("&#60;/script&#62;&#60;b x=&#39;&#34;&#39;&#62;\\N&#38;amp;\uFFFD\uFFFD")));
  }
  EXPECT_THAT(to_dot(tape),
              AllOf(HasSubstr("</script><b x='\\\"'>\\\\N&amp;amp;\uFFFD\uFFFD"), HasSubstr("b0 -> b1;")));
}

TEST(TapePictures, ALongTapeIsCutWithANotice) {
  Tensor x = tensor(1.0).requires_grad(true);
  for (int i = 0; i < 20000; ++i) x = x + 1;
  const Tape tape(x);
  for (const std::string& picture : {to_html(tape), to_svg(tape), to_dot(tape)}) {
    EXPECT_THAT(picture, HasSubstr("The first 19700 of 20000 ops are not shown"));
    EXPECT_LT(picture.size(), 600000);
  }
  EXPECT_THAT(to_html(Tape(ones({1}))), HasSubstr("No op was recorded"));
  const std::filesystem::path path = fresh_folder() / "tape.dot";
  save_dot(path, tape, {.most_ops = 1});
  EXPECT_EQ(printed(std::ifstream(path).rdbuf()), to_dot(tape, {.most_ops = 1}));
  EXPECT_REFUSED(save_html(path / "below", tape), "save_html", "cannot write");
}

TEST(PatternPictures, ShowEntriesOrTheirDensity) {
  EXPECT_EQ(to_text(patterns::causal(3)), "[3, 3], 6 entries\n# . .\n# # .\n# # #\n");
  EXPECT_EQ(to_text(patterns::causal(5), {.most_cells = 3}),
            "[5, 5], 15 entries; a cell is 2 x 2\n* . .\n# * .\n# # #\n");
  EXPECT_EQ(to_text(patterns::window(1000000, 5), {.most_cells = 2}),
            "[1000000, 1000000], 10999970 entries; a cell is 500000 x 500000\n: :\n: :\n");
  EXPECT_EQ(to_text(patterns::stack({patterns::window(2, 0), patterns::causal(2)}), {.most_matrices = 1}),
            "[2, 2, 2], 5 entries; 1 more matrices are not shown\n[0]\n# .\n. #\n");
  EXPECT_EQ(to_text(patterns::full(0, 4)), "[0, 4], 0 entries\n");
  EXPECT_THAT(to_svg(patterns::causal(2)), HasSubstr("d='M0 0h1v1H0zM0 1h2v1H0z'"));
  EXPECT_THAT(to_svg(CsrTensor(patterns::causal(2), tensor({-4.0, 0.0, kNaN}))),
              AllOf(HasSubstr("'0.08' d='M0 1h1v1H0z'"), HasSubstr("'1' d='M0 0h1v1H0z'"),
                    HasSubstr("'#000' d='M1 1h1v1H1z'"), HasSubstr("row (query)"), HasSubstr(">-4<")));
  EXPECT_REFUSED(to_text(patterns::causal(2), {.most_cells = 0}), "most_cells");
}

TEST_P(Seeing, AProfileCountsOpsAndTheirRules) {
  nn::MLP mlp(8, 16, 8);
  mlp.to(device());
  const Tensor x = randn({32, 8}, device());
  const Profile profile(device());
  backward(sum(mlp(x)));
  EXPECT_REFUSED(x + mlp.fc1.bias, "broadcast");
  EXPECT_REFUSED(Profile(), "has one already");
  std::map<std::string, ProfileRow> rows;
  for (const ProfileRow& row : profile.rows()) rows[row.name + (row.is_backward ? "'" : "")] = row;
  EXPECT_EQ(rows["linear"].calls, 2);
  EXPECT_EQ(rows["linear'"].calls, 2);
  EXPECT_EQ(rows["add"].calls, 1);
  EXPECT_EQ(rows["gelu"].allocated_bytes, 32 * 16 * 4);
  EXPECT_EQ(rows["gelu"].kept_bytes, 32 * 16 * 4);
  EXPECT_FALSE(rows.contains("matmul"));
  EXPECT_THAT(printed(profile), testing::ContainsRegex("gelu backward +1 "));
}

}  // namespace
}  // namespace lacuna::test
