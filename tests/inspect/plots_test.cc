#include <fstream>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

LACUNA_DEVICE_SUITE(Plots);

auto has_label(const std::string& words) { return HasSubstr(">" + words + "</text>"); }

TEST(Charts, PlaceValuesOnPlainAndLogarithmicAxes) {
  // The frame is 480 x 280, and the values span 16/17 of it.
  EXPECT_THAT(
      to_svg(plots::Chart{.curves = {{"loss", {0, 2, 1}}}, .x_label = "step"}),
      AllOf(HasSubstr("d='M54.1 283.8L280 20.2L505.9 152'"), has_label("loss"), has_label("step"), has_label("1.5")));
  EXPECT_THAT(to_svg(plots::Chart{.points = {{.y = {1, 100, 10}, .x = {0, 1, 2}}}, .log_y = true}),
              AllOf(HasSubstr("d='M54.1 283.8h0M280 20.2h0M505.9 152h0'"), has_label("20"), Not(has_label("40"))));
  EXPECT_THAT(to_svg(plots::Chart{.curves = {{.y = {3.3, 0.17}}}, .log_y = true}),
              AllOf(has_label("0.2"), has_label("2")));
  EXPECT_THAT(to_svg(plots::Chart{.curves = {{.y = {1, 1000}}}, .log_y = true}),
              AllOf(has_label("10"), Not(has_label("20"))));
}

TEST(Charts, LeaveGapsAndSurviveAnyNumbers) {
  EXPECT_THAT(to_svg(plots::Chart{.curves = {{"loss", {1, 2, kNaN, 3, kInf, 0}}}, .log_y = true}),
              has_label("loss (3 not shown)"));
  for (const std::vector<double>& y : std::vector<std::vector<double>>{
           {}, {0}, {1}, {5, 5}, {kNaN}, {-1.7e308, 1.7e308}, {5e-324, 1.7e308}, {5e-324, 1e-323}, {1, 1 + 1e-15}}) {
    for (const bool is_log : {false, true}) {
      const std::string svg = to_svg(plots::Chart{.curves = {{"", y, y}}, .log_x = is_log, .log_y = is_log});
      EXPECT_THAT(svg, AllOf(Not(HasSubstr("NaN")), Not(HasSubstr("inf"))));
      EXPECT_LT(svg.size(), 8000);
    }
  }
  EXPECT_REFUSED(to_svg(plots::Chart{}), "no curves");
  EXPECT_REFUSED(to_svg(plots::Chart{.curves = {{"loss", {1, 2}, {1}}}}), "loss", "1 values of x for 2");
}

TEST(Charts, ALongCurveStaysSmallAndKeepsItsSpike) {
  std::vector<double> losses = rand({200000}).to_vector<double>();
  losses[123457] = 50;
  const std::filesystem::path path = fresh_folder() / "loss.svg";
  save_svg(path, {.curves = {{"", losses}}});
  const std::string svg = printed(std::ifstream(path).rdbuf());
  EXPECT_LT(svg.size(), 40000);
  EXPECT_THAT(svg, HasSubstr(" 20.2L"));
  EXPECT_REFUSED(save_svg(path / "below", plots::Chart{.curves = {{"", {1}}}}), "save_svg", "cannot write");
}

TEST_P(Plots, AHeatMapHasNamesSignsAndAColourBar) {
  EXPECT_THAT(
      to_svg(plots::HeatMap{.values = constant({-8, 8, 0, kNaN}, {2, 2}), .columns = {"cat", "dog"}}),
      AllOf(HasSubstr("'#b3261e' fill-opacity='1' d='M0 0h1"), HasSubstr("'#1f4fa8' fill-opacity='1' d='M1 0h1"),
            HasSubstr("'#000' d='M1 1h1"), has_label("dog"), has_label("1"), has_label("-8")));
  const Tensor large = zeros({1000, 300}, device());
  fill_(large[999][299], -7);
  EXPECT_THAT(to_svg(plots::HeatMap{large}), AllOf(HasSubstr("a cell is 4 x 4"), HasSubstr("'1' d='M74 249h1")));
  EXPECT_THAT(to_svg(plots::HeatMap{zeros({0, 3}, device())}), HasSubstr("</svg>"));
  EXPECT_REFUSED(to_svg(plots::HeatMap{constant({1})}), "[rows, columns]");
  EXPECT_REFUSED(to_svg(plots::HeatMap{.values = large, .rows = {"a"}}), "names for 1 rows");
}

TEST_P(Plots, ImagesAreScaledToTheirRange) {
  const Tensor grey = constant({0, 1, 2, 4}, {2, 2});
  const std::string svg = to_svg(plots::Images{grey});
  EXPECT_THAT(svg, HasSubstr("base64,iVBORw0KGgoAAAANSUhEUgAAAAIAAAACCAIAAAD91Jpz"));  // The header of a 2 x 2 PNG.
  EXPECT_EQ(to_svg(plots::Images{expand(grey * 3 - 1, {1, 3, 2, 2})}), svg);
  EXPECT_NE(to_svg(plots::Images{.pixels = grey, .high = 8}), svg);
  EXPECT_NE(to_svg(plots::Images{transpose(grey, 0, 1)}), svg);
  EXPECT_REFUSED(to_svg(plots::Images{zeros({2, 2, 2})}), "1 or 3", "[2, 2, 2]");
  EXPECT_REFUSED(to_svg(plots::Images{.pixels = grey, .captions = {"a", "b"}}), "2 captions for 1");
  EXPECT_REFUSED(to_svg(plots::Images{.pixels = grey, .low = 2, .high = 1}), "in that order");
}

TEST(Charts, LabelsStayText) {
  const std::string name = "<b x='\"'>&\xff";
  const Tensor one = ones({1, 1});
  for (const std::string& svg :
       {to_svg(plots::Chart{{{name, {1}}}, {{name, {1}}}, name, name, name}),
        to_svg(plots::HeatMap{one, name, name, name, {name}, {name}}), to_svg(plots::Images{one, name, {name}})}) {
    EXPECT_THAT(svg, AllOf(Not(HasSubstr("<b ")), Not(HasSubstr("\xff")),
                           has_label("&#60;b x=&#39;&#34;&#39;&#62;&#38;\uFFFD")));
  }
}

}  // namespace
}  // namespace lacuna::test
