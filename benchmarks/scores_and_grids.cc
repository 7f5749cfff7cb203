// Attention with users' functions, and on grids. The label is the route.

#include <cmath>

#include "benchmarks/timing.h"
#include "lacuna/sparse/attention/route/control.h"

namespace lacuna::benchmarks {
namespace {

using std::int64_t;
using At = const AttentionPair&;

struct Scoring {
  AttentionOptions options = {};
  std::vector<Tensor> learned = {};
};
using MakeScoring = std::function<Scoring(const Shape& q, Device)>;

Scoring plain(const Shape& /*q*/, Device /*place*/) { return {}; }

Scoring forgetting(const Shape& q, Device place) {
  const Tensor decay = leaf({q[0], q[1], q[2]}, DType::f32, place);
  return {{.score = [=](const Tensor& s, At at) { return s + take(decay, {at.batch, at.head, at.key}); }}, {decay}};
}

Scoring distances(const Shape& q, Device place) {
  const Tensor points = randn({3, q[2]}, place), slopes = randn({q[1]}, place);
  return {{.score = [=](const Tensor& s, At at) {
    const auto square = [&](int axis) { return pow(take(points[axis], {at.query}) - take(points[axis], {at.key}), 2); };
    return s - take(slopes, {at.head}) * sqrt(square(0) + square(1) + square(2));
  }}};
}

Scoring two_terms(const Shape& q, Device place) {
  const Tensor slopes = to(patterns::alibi_slopes(q[1]), {DType::f32, place});
  return {{.score = [=](const Tensor& s, At at) {
    return 50 * tanh(s / 50) - take(slopes, {at.head}) * to(at.query - at.key, DType::f32);
  }}};
}

// These three are also built in: see everyday.cc.

Scoring softcap(const Shape& /*q*/, Device /*place*/) {
  return {{.score = [](const Tensor& s, At) { return 50 * tanh(s / 50); }}};
}

Scoring alibi(const Shape& q, Device place) {
  const Tensor slopes = to(patterns::alibi_slopes(q[1]), {DType::f32, place});
  return {{.score = [=](const Tensor& s, At at) {
    return s - take(slopes, {at.head}) * abs(to(at.query - at.key, DType::f32));
  }}};
}

Scoring relative_bias(const Shape& q, Device place) {
  const Tensor table = leaf({q[1], 255}, DType::f32, place);
  return {{.score = [=](const Tensor& s,
                        At at) { return s + take(table, {at.head, clamp(at.key - at.query + 127, 0, 254)}); }},
          {table}};
}

Scoring gatv2(const Shape& q, Device place) {
  const Tensor directions = leaf({q[1], q[3]}, DType::f32, place);
  return {{.product = [=](const Tensor& a, const Tensor& b,
                          At at) { return sum(take(directions, {at.head}) * leaky_relu(a + b, 0.2), -1); }},
          {directions}};
}

MakeScoring by_offset(double line, int64_t window) {
  return [=](const Shape& q, Device place) {
    const Tensor table = leaf({q[1], 2 * window - 1, 2 * window - 1}, DType::f32, place);
    const auto middle = static_cast<double>(window - 1);
    return Scoring{{.score =
                        [=](const Tensor& s, At at) {
                          return s + take(table,
                                          {at.head, floor_divide(at.key, line) - floor_divide(at.query, line) + middle,
                                           at.key % line - at.query % line + middle});
                        }},
                   {table}};
  };
}

/// With `left_out`, it takes the best route without that row of the table, and without windows.
void add(const std::string& device, const std::string& name, const Shape& shape, const std::function<Pattern()>& make,
         const MakeScoring& scoring = plain, const std::string& left_out = "") {
  const auto prepare = [=](Device place) {
    const auto draw = [&] { return leaf(shape, usual_dtype(place), place); };
    const Tensor q = draw(), k = draw(), v = draw();
    const Scoring own = scoring(shape, place);
    const Pattern pattern = make();
    Work work{.forward = [=] { return attention(q, k, v, pattern, own.options); }, .inputs = own.learned};
    work.inputs.insert(work.inputs.begin(), {q, k, v});
    const detail::RouteControl control;
    work.forward();
    if (control.taken.windows != 0 && !left_out.empty()) {
      AttentionOptions in_boxes = own.options;
      in_boxes.kernel = AttentionKernel::tiles64;
      attention(q, k, v, pattern, in_boxes);
    }
    const detail::Route route = control.next_best.contains(left_out) ? control.next_best.at(left_out) : control.taken;
    work.label = joined(route);
    work.forward = [route, attend = work.forward] {
      const detail::RouteControl forced(route);
      return attend();
    };
    return work;
  };
  add_benchmarks(device, name, prepare);
}

void add_scores(const std::string& device, int64_t batch, int64_t heads, int64_t length, int64_t wide) {
  const auto window = [=] { return patterns::causal(length) & patterns::window(length, 1023); };
  const Shape shape(batch, heads, length, 64), nodes(1, 8, 20000 * batch * batch * batch, 32);
  add(device, "scores/plain", shape, window);
  add(device, "scores/forgetting", shape, window, forgetting);
  add(device, "scores/distances", shape, window, distances);
  add(device, "scores/two_terms", {batch, heads, length, wide}, window, two_terms);
  add(device, "scores/softcap", {batch, heads, length, wide}, window, softcap);
  add(device, "scores/alibi", {batch, heads, length, wide}, window, alibi);
  add(device, "scores/relative_bias", shape, window, relative_bias);
  const auto graph = [=] { return patterns::random(nodes[2], nodes[2], 15.0 / static_cast<double>(nodes[2])); };
  add(device, "scores/graph_plain", nodes, graph);
  add(device, "scores/graph_gatv2", nodes, graph, gatv2);
}

/// The CPU has one sample of 4 heads. Each is also timed with the tokens in their own order, and with copies.
void add_grid(const std::string& name, const Shape& shape, const std::function<Pattern()>& make,
              const MakeScoring& scoring = plain) {
  const Shape small(1, 4, shape[2], shape[3]);
  add("cpu", "grids/" + name, small, make, scoring);
  add("cpu", "grids/" + name + "/in_order", small, make, scoring, "reordered");
  add("cuda", "grids/" + name, shape, make, scoring);
  add("cuda", "grids/" + name + "/in_order", shape, make, scoring, "reordered");
  add("cuda", "grids/" + name + "/copied", shape, make, scoring, "in_place");
}

}  // namespace

void add_score_and_grid_benchmarks() {
  add_scores("cpu", 1, 4, 4096, 64);
  add_scores("cuda", 2, 16, 8192, 128);

  using namespace patterns;
  add_grid("dilated", {2, 16, 8192, 64}, [] { return dilated(8192, 256, 8); });
  add_grid("axial", {2, 16, 16384, 64}, [] { return axial({128, 128}); });
  add_grid("swin", {64, 3, 3136, 32}, [] { return swin({56, 56}, 7, 3); });
  add_grid("swin_bias", {64, 3, 3136, 32}, [] { return swin({56, 56}, 7, 3); }, by_offset(56, 7));
  add_grid("neighbours_3d", {1, 8, 36864, 128}, [] { return local({16, 48, 48}, 5.5, {.p = INFINITY}); });
  add_grid("neighbours_2d", {4, 8, 16384, 32}, [] { return neighbourhood({128, 128}, 13); });
  add_grid("neighbours_2d_bias", {4, 8, 16384, 32}, [] { return neighbourhood({128, 128}, 13); }, by_offset(128, 13));
  add_grid("other_axial", {4, 8, 7200, 64}, [] { return axial({90, 80}); });
  add_grid("other_swin", {16, 4, 9216, 32}, [] { return swin({96, 96}, 12, 6); });
  add_grid("other_swin_bias", {16, 4, 9216, 32}, [] { return swin({96, 96}, 12, 6); }, by_offset(96, 12));
  add_grid("other_swin_of_10", {12, 6, 9600, 32}, [] { return swin({80, 120}, 10, 5); });
  // No cost was fitted to these.
  add_grid("other_dilated", {4, 12, 6000, 64}, [] { return causal(6000) & dilated(6000, 300, 5); });
  add_grid("other_neighbours", {8, 4, 7000, 64}, [] { return neighbourhood({70, 100}, 7); });
  add_grid("other_neighbours_3d", {2, 8, 19200, 64}, [] { return local({12, 40, 40}, 4.5, {.p = INFINITY}); });
  add_grid("other_neighbours_bias", {8, 4, 7000, 64}, [] { return neighbourhood({70, 100}, 7); }, by_offset(100, 7));
  add_grid("other_dilated_neighbours", {8, 4, 9216, 32}, [] { return neighbourhood({96, 96}, 7, {.dilation = 4}); });
}

}  // namespace lacuna::benchmarks
