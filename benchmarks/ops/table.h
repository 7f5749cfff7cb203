#pragma once

#include <lacuna/lacuna.h>

#include <cmath>
#include <functional>
#include <string>
#include <vector>

// Every public op, beside the same in PyTorch. compare_ops.py evaluates that text on the same tensors.

namespace lacuna::benchmarks {

struct Row {
  std::string call, peer;
  std::function<Tensor()> run;
};

#define ROW(call, peer) {#call, peer, [this]() -> Tensor { return call; }}
#define SAME(call) ROW(call, #call)

/// Most inputs are m x n, and the others have about as many elements.
struct Table {
  Tensor constant(const std::string& name, const Tensor& values) { return named[name] = values; }
  Tensor leaf(const std::string& name, const Tensor& values) {
    return constant("input_" + name, values.requires_grad(true));
  }
  std::vector<Row> rows();

  const std::int64_t m, n;
  const TensorOptions real, whole{DType::i64, real.device}, single{DType::f32, real.device};
  const std::int64_t side = std::lround(std::sqrt(m * n / 512.0)) * 2, nodes = m * n / 64;
  TensorMap named = {};

  const Tensor x = leaf("x", randn({m, n}, real)), y = leaf("y", randn({m, n}, real)),
               p = leaf("p", 0.01 + 0.98 * rand({m, n}, real)), line = leaf("line", randn({m * n}, real)),
               w = leaf("w", randn({n}, real)), b = leaf("b", randn({n}, real)),
               column = leaf("column", randn({m, 1}, real)), part = leaf("part", randn({m, n / 4}, real)),
               matrix = leaf("matrix", randn({256, n}, real)), cube = leaf("cube", randn({side, side, 128}, real)),
               heads = leaf("heads", randn({m / 32, 2, n / 4, 64}, real)),
               image = leaf("image", randn({4, 32, side, side}, real)),
               filter = leaf("filter", randn({32, 32, 3, 3}, real)),
               depthwise = leaf("depthwise", randn({32, 1, 3, 3}, real)),
               features = leaf("features", randn({nodes, 64}, single));
  const Tensor target = constant("target", rand({m, n}, real)), scratch = constant("scratch", zeros({m, n}, real)),
               mask = constant("mask", target < 0.5), other = constant("other", rand({m, n}, single) < 0.5),
               ids = constant("ids", randint(0, n, {m * n}, whole)),
               classes = constant("classes", randint(0, n, {m}, whole)),
               picks = constant("picks", randint(0, m, {m}, whole)),
               counts = constant("counts", randint(0, 3, {m}, whole)),
               places = constant("places", argsort(rand({m, n / 4}, single)) * 4),
               repeated = constant("repeated", randint(0, n, {m, n / 4}, whole));

  // A graph with 8 edges for each node, and a batch of a sixteenth of them.
  const Tensor heads_of = constant("heads_of", randint(0, nodes, {8 * nodes}, whole)),
               tails_of = constant("tails_of", randint(0, nodes, {8 * nodes}, whole)),
               strengths = constant("strengths", rand({8 * nodes}, single)),
               batch = constant("batch", arange(0, nodes, 16, whole));
  const CsrTensor graph = CsrTensor::from_coo(heads_of, tails_of, strengths, {nodes, nodes});
  const Tensor thin = constant("thin", to(target, single) * to(target < 0.05, single));
  const CsrTensor sparse = to_csr(thin);
  nn::BatchNorm norm_of_rows{n}, norm_of_images{32};
};

inline std::vector<Row> Table::rows() {
  norm_of_rows.to(real.device), norm_of_images.to(real.device);
  return {
      SAME(x + y),
      SAME(x - y),
      SAME(x * y),
      SAME(x / p),
      SAME(x * 2),
      SAME(-x),
      SAME(x + w),
      SAME(x * column),
      SAME(cube + transpose(cube, 0, 1)),
      SAME(floor_divide(ids, 7)),
      SAME(remainder(ids, 7)),
      SAME(abs(x)),
      SAME(sign(x)),
      SAME(floor(x)),
      SAME(round(x)),
      SAME(exp(x)),
      SAME(expm1(x)),
      SAME(log(p)),
      SAME(log1p(p)),
      SAME(sqrt(p)),
      SAME(rsqrt(p)),
      SAME(sin(x)),
      SAME(cos(x)),
      SAME(erf(x)),
      SAME(pow(x, 2)),
      SAME(pow(x, 3)),
      SAME(pow(p, 1.7)),
      SAME(pow(p, target)),
      SAME(relu(x)),
      SAME(leaky_relu(x)),
      SAME(elu(x)),
      SAME(sigmoid(x)),
      SAME(tanh(x)),
      SAME(silu(x)),
      SAME(softplus(x)),
      SAME(gelu(x)),
      ROW(gelu_tanh(x), "gelu(x, approximate='tanh')"),
      SAME(dropout(x, 0.1)),

      SAME(x < y),
      SAME(eq(x, y)),
      SAME(ne(ids, 3)),
      SAME(isnan(x)),
      SAME(isfinite(x)),
      SAME(mask & other),
      SAME(~mask),
      SAME(where(mask, x, y)),
      SAME(masked_fill(x, mask, 0)),
      SAME(maximum(x, y)),
      SAME(minimum(x, y)),
      SAME(clamp(x, -1, 1)),

      SAME(sum(x)),
      SAME(sum(x, 0)),
      SAME(sum(x, 1)),
      SAME(sum(mask)),
      SAME(mean(x)),
      SAME(mean(x, 1)),
      ROW(mean(image, {0, 2, 3}), "image.mean((0, 2, 3))"),
      SAME(var(x, 0)),
      SAME(var(x, 1)),
      SAME(logsumexp(x, 1)),
      SAME(amax(x, 1)),
      SAME(amin(x, 0)),
      SAME(argmax(x, 1)),
      SAME(argmin(x, 0)),
      SAME(argmax(line)),
      SAME(all(mask, 1)),
      SAME(any(mask)),
      SAME(cumsum(x, 0)),
      SAME(cumsum(x, 1)),
      SAME(cumsum(ids, 0)),
      SAME(softmax(x, 0)),
      SAME(softmax(x, 1)),
      SAME(log_softmax(x, 1)),
      ROW(layer_norm(x, {w, b}), "layer_norm(x, (n,), w, b)"),
      ROW(rms_norm(x, {w}), "rms_norm(x, (n,), w, 1e-5)"),
      SAME(normalize(x)),
      SAME(norm_of_rows(x)),
      SAME(norm_of_images(image)),

      SAME(mse_loss(x, target)),
      SAME(binary_cross_entropy(p, target)),
      SAME(binary_cross_entropy_with_logits(x, target)),
      SAME(kl_div(x, target)),
      SAME(cross_entropy(x, classes)),
      SAME(cross_entropy(x, target)),
      ROW(cross_entropy(x, classes, {.label_smoothing = 0.1}), "cross_entropy(x, classes, label_smoothing=0.1)"),
      ROW(linear_cross_entropy(x, matrix, counts), "cross_entropy(linear(x, matrix), counts)"),

      SAME(linear(x, matrix)),
      SAME(matmul(x, w)),
      ROW(einsum("ik,jk->ij", {x, matrix}), "einsum('ik,jk->ij', x, matrix)"),
      ROW(cdist(x, matrix), "cdist(x.float(), matrix.float())"),
      ROW(attention(heads, heads, heads), "scaled_dot_product_attention(heads, heads, heads)"),
      ROW(conv2d(image, filter, {}, {.padding = 1}), "conv2d(image, filter, padding=1)"),
      ROW(conv2d(image, depthwise, {}, {.padding = 1, .groups = 32}), "conv2d(image, depthwise, padding=1, groups=32)"),
      ROW(conv1d(flatten(image, 2), flatten(filter, 2)), "conv1d(image.flatten(2), filter.flatten(2))"),
      SAME(avg_pool2d(image, 2)),
      SAME(max_pool2d(image, 2)),
      ROW(max_pool2d(image, 3, {.stride = 2, .padding = 1}), "max_pool2d(image, 3, 2, 1)"),
      ROW(upsample_nearest2d(image, 2), "interpolate(image, scale_factor=2)"),
      ROW(interpolate(image, {side * 3 / 2, side * 3 / 2}, {.mode = Interpolation::linear}),
          "interpolate(image, side * 3 // 2, mode='bilinear')"),
      ROW(interpolate(image, {side * 3 / 2, side * 3 / 2}, {.mode = Interpolation::cubic}),
          "interpolate(image, side * 3 // 2, mode='bicubic')"),

      // PyTorch would make the upstream gradient itself the leaf's, so these views are taken of a result.
      ROW(reshape(-x, {n, m}), "(-x).reshape(n, m)"),
      SAME(flatten(-x)),
      SAME(unsqueeze(-x, 0)),
      SAME(squeeze(-column, 1)),
      ROW(stack({-x, -y}), "stack((-x, -y))"),

      SAME(detach(x)),
      ROW(expand(w, {m, n}), "w.expand(m, n)"),
      ROW(slice(x, 1, 0, n / 2), "x[:, : n // 2]"),
      SAME(select(x, 0, 1)),
      SAME(split(x, 16, 0)[1]),
      ROW(split_with_sizes(x, {8, n - 8}, 1)[1], "x.split([8, n - 8], 1)[1]"),
      SAME(unbind(cube, 0)[1]),
      SAME(clone(x)),
      ROW(contiguous(transpose(x, 0, 1)), "x.T.contiguous()"),
      ROW(contiguous(permute(heads, {0, 2, 1, 3})), "heads.permute(0, 2, 1, 3).contiguous()"),
      ROW(to(x, DType::f16), "x.half()"),
      ROW(cat({x, y}, 1), "cat((x, y), 1)"),
      ROW(pad(x, {1, 2, 3, 4}), "pad(x, (1, 2, 3, 4))"),
      ROW(flip(x, 0), "x.flip(0)"),
      ROW(flip(x, 1), "x.flip(1)"),
      SAME(roll(x, 5, 1)),
      SAME(tril(x)),
      SAME(triu(x, 1)),
      SAME(repeat_interleave(x, 2, 0)),
      SAME(repeat_interleave(x, 3, 1)),
      SAME(repeat_interleave(x, counts, 0)),
      ROW(fill_(scratch, 1), "scratch.fill_(1)"),
      ROW(scaled_index_add_(scratch, picks, target), "scratch.index_add_(0, picks, target)"),
      ROW(copy_(scratch, target), "scratch.copy_(target)"),
      ROW(scratch += target, "scratch.add_(target)"),

      SAME(gather(x, 1, repeated)),
      SAME(index_select(x, 0, picks)),
      SAME(embedding(picks, x)),
      ROW(take(x, {picks, classes}), "x[picks, classes]"),
      ROW(index_select_cat({x, y}, {picks, counts}), "cat((x[picks].flatten(), y[counts].flatten()))"),
      SAME(index_add(x, 0, picks, y)),
      ROW(scaled_index_add(x, picks, y, {w}), "index_add(x, 0, picks, y * w)"),
      SAME(scatter_add(x, 1, repeated, part)),
      SAME(scatter(x, 1, places, part)),
      ROW(scatter_reduce(x, 1, repeated, part, Aggregation::max), "x.scatter_reduce(1, repeated, part, 'amax')"),
      ROW(scatter_reduce(x, 1, repeated, part, Aggregation::mean), "x.scatter_reduce(1, repeated, part, 'mean')"),

      SAME(sort(x).values),
      SAME(sort(line).values),
      ROW(argsort(ids), "ids.argsort(stable=True)"),
      SAME(topk(x, 8).values),
      SAME(topk(line, 100).values),
      ROW(unique(ids).inverse, "unique(ids, return_inverse=True, return_counts=True)[1]"),
      ROW(unique(thin).inverse, "unique(thin, return_inverse=True, return_counts=True)[1]"),
      SAME(nonzero(mask)),
      SAME(bincount(ids)),
      SAME(one_hot(classes, n)),
      ROW(full({m, n}, 2, real), "full_like(target, 2)"),
      ROW(rand({m, n}, real), "rand_like(target)"),
      ROW(randn({m, n}, real), "randn_like(target)"),
      ROW(randperm(m * n, whole), "randperm(m * n, device=x.device)"),
      SAME(multinomial(target, 1)),
      SAME(multinomial(target, 8)),
      ROW(multinomial(target, 64, {.replacement = true}), "multinomial(target, 64, True)"),

      ROW(CsrTensor::from_coo(heads_of, tails_of, strengths, {nodes, nodes}).values(), "from_coo().values()"),
      ROW(to_csr(thin).values(), "thin.to_sparse_csr().values()"),
      ROW(to_dense(sparse), "sparse.to_dense()"),
      ROW(to_coo(graph).rows, "graph.to_sparse_coo().indices()[0]"),
      ROW(patterns::degrees(graph.pattern()), "graph.crow_indices().diff()"),
      ROW(spmm(graph, features), "graph @ features"),
      ROW(matmul(graph, graph).values(), "(graph @ graph if x.is_cuda else edges @ edges).values()"),
      ROW(sddmm(features, features, graph.pattern()).values(),
          "sampled_addmm(graph, features, features.T, beta=0).values()"),
      ROW(masked_matmul(features, transpose(features, 0, 1), graph.pattern()).values(),
          "sampled_addmm(graph, features, features.T, beta=0).values()"),
      ROW(softmax(graph).values(), "torch.sparse.softmax(edges, 1).values()"),
      ROW(subgraph(graph, batch).values(), "subgraph(batch)"),
      ROW(sample_neighbors(graph, batch, 4).values(), "sample_neighbors(batch, 4)"),
  };
}

#undef SAME
#undef ROW

}  // namespace lacuna::benchmarks
