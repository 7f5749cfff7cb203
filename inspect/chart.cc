#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "lacuna/inspect/detail/axes.h"
#include "lacuna/inspect/detail/markup.h"
#include "lacuna/inspect/plots.h"
#include "lacuna/io/detail/files.h"

namespace lacuna {

using namespace detail;

namespace {

constexpr std::array kColours{kBlue, "#d9730d", "#2e8b57", kRed, "#7b4fb5", "#0f8f9e", "#8a6d3b", "#59637a"};

struct Point {
  double x, y;
};

/// The stretches of a series between its gaps.
struct Trace {
  Trace(const plots::Series& series, const plots::Chart& chart, bool joins) : name(series.name), is_curve(joins) {
    require(series.x.empty() || series.x.size() == series.y.size(), "the series \"", series.name, "\" has ",
            series.x.size(), " values of x for ", series.y.size(), " of y");
    std::size_t gaps = 0;
    for (std::size_t i = 0; i < series.y.size(); ++i) {
      const Point point{series.x.empty() ? static_cast<double>(i) : series.x[i], series.y[i]};
      if (Scale::can_show(point.x, chart.log_x) && Scale::can_show(point.y, chart.log_y)) {
        stretches.back().push_back(point);
      } else if (++gaps, !stretches.back().empty()) {
        stretches.emplace_back();
      }
    }
    if (gaps > 0) name += text(name.empty() ? "(" : " (", gaps, " not shown)");
  }

  std::string name;
  bool is_curve;
  std::vector<std::vector<Point>> stretches{1};
};

Scale scale_of(const std::vector<Trace>& traces, double Point::* coordinate, bool is_logarithmic) {
  std::vector<double> values;
  for (const Trace& trace : traces) {
    for (const std::vector<Point>& stretch : trace.stretches) {
      for (const Point& point : stretch) values.push_back(point.*coordinate);
    }
  }
  return {values, is_logarithmic};
}

std::string spot(const Point& point) { return pixels(point.x) + ' ' + pixels(point.y); }

/// Of the points in one column of pixels it keeps the ends and the extremes, so a long run's file stays small.
std::string curve_through(const std::vector<Point>& points) {
  std::string path;
  for (auto first = points.begin(), end = first; first != points.end(); first = end) {
    end = std::find_if(first, points.end(),
                       [&](const Point& each) { return std::floor(each.x) != std::floor(first->x); });
    const auto [lowest, highest] = std::ranges::minmax_element(first, end, {}, &Point::y);
    for (const auto kept : std::set{first, lowest, highest, end - 1}) path += (path.empty() ? 'M' : 'L') + spot(*kept);
  }
  return path;
}

std::string marks(const std::string& path, const char* colour, bool is_curve) {
  return path.empty() ? path
                      : text("<path d='", path, "' fill='none' stroke='", colour, "' stroke-width='",
                             is_curve ? "1.6" : "5", "' stroke-linecap='round' stroke-linejoin='round'/>\n");
}

}  // namespace

std::string to_svg(const plots::Chart& chart) {
  const OpScope scope("to_svg");
  std::vector<Trace> traces;
  traces.reserve(chart.curves.size() + chart.points.size());
  for (const plots::Series& series : chart.curves) traces.emplace_back(series, chart, true);
  for (const plots::Series& series : chart.points) traces.emplace_back(series, chart, false);
  require(!traces.empty(), "the chart has no curves and no points");

  const Scale x_scale = scale_of(traces, &Point::x, chart.log_x), y_scale = scale_of(traces, &Point::y, chart.log_y);
  const Axis x_axis{x_scale.ticks(), chart.x_label, true};
  Axis y_axis{y_scale.ticks(), chart.y_label, true};
  for (Tick& tick : y_axis.ticks) tick.share = 1 - tick.share;
  const Frame frame{y_axis.width(), chart.title.empty() ? 12 : 30, 480, 280};
  std::string body =
      title_at(frame.left, chart.title) + y_axis.left_of(frame) + x_axis.below(frame) + outline_of(frame);

  const int64_t right = frame.left + frame.width;
  int64_t width = std::max(right + 32, frame.left + width_of_label(chart.title)), legend_y = frame.top - 8;
  for (std::size_t i = 0; i < traces.size(); ++i) {
    const char* colour = kColours[i % kColours.size()];
    std::string curve, dots;
    std::set<std::pair<int64_t, int64_t>> dotted;
    for (std::vector<Point>& stretch : traces[i].stretches) {
      for (Point& point : stretch) {
        point = {frame.left + x_scale.share_of(point.x) * frame.width,
                 frame.top + (1 - y_scale.share_of(point.y)) * frame.height};
        const bool is_dot = !traces[i].is_curve || stretch.size() == 1;
        if (is_dot && dotted.emplace(std::lround(point.x), std::lround(point.y)).second)
          dots += 'M' + spot(point) + "h0";
      }
      if (traces[i].is_curve && stretch.size() > 1) curve += curve_through(stretch);
    }
    body += marks(curve, colour, true) + marks(dots, colour, false);
    if (traces[i].name.empty()) continue;
    legend_y += kPlotLine;
    body += marks(text("M", right + 22, " ", legend_y, traces[i].is_curve ? "m-8 0h16" : "h0"), colour,
                  traces[i].is_curve) +
            label_at(right + 36, legend_y, traces[i].name);
    width = std::max(width, right + 44 + width_of_label(traces[i].name));
  }
  const int64_t height = std::max(frame.top + frame.height + x_axis.height(), legend_y + kPlotLine);
  return svg_start(width, height, kPlotFont) + body + "</svg>\n";
}

void save_svg(const std::filesystem::path& path, const plots::Chart& chart) {
  const OpScope scope("save_svg");
  write_file(path, to_svg(chart));
}

}  // namespace lacuna
