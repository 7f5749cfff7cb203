#include "lacuna/sparse/attention/choice/indexer_loss.h"

#include "lacuna/engine/modes.h"
#include "lacuna/observers/detail/anomaly.h"
#include "lacuna/ops/activations.h"
#include "lacuna/ops/detail/definition.h"
#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/ops/matmul.h"
#include "lacuna/ops/softmax.h"
#include "lacuna/sparse/attention/kernels/indexer_loss.h"
#include "lacuna/sparse/attention/run/arrangement.h"

namespace lacuna::detail {
namespace {

/// The losses but for a constant, on copies of the keys. The slopes give the targets back.
Tensor definition(const IndexerHeads& indexer, const Tensor& lists, const Tensor& slopes) {
  const auto padding = allow_anomalies();
  const Tensor sees = ne(lists, -1), samples = reshape(arange(lists.size(0), lists.options()), {lists.size(0), 1, 1});
  const Tensor keys = take(widened(squeeze(indexer.keys, 1)), {samples, where(sees, lists, 0)});
  const Tensor products = matmul(transpose(widened(indexer.queries), 1, 2), transpose(keys, 2, 3));
  const Tensor scores = squeeze(matmul(unsqueeze(indexer.weights, 2), relu(products)), 2);
  const Tensor guess = where(sees, log_softmax(where(sees, scores, -kInfinity<double>)), 0);
  return sum((slopes - detach(exp(guess))) * guess, -1);
}

/// A problem, and the tensors that it points into.
class Arranged {
 public:
  Arranged(const IndexerHeads& indexer, const Tensor& lists, const Tensor& slopes) : weights_(packed(indexer.weights)) {
    problem.dtype = kernel_dtype(indexer.queries);
    problem.index_q = read(indexer.queries), problem.index_k = read(indexer.keys, true);
    problem.weights = weights_.data_ptr(), problem.slopes = slopes.data_ptr();
    problem.lists = elements<int64_t>(lists), problem.listed = lists.size(-1);
  }

  Heads read(const Tensor& x, bool by_key_head = false) {
    Heads heads = heads_in(kept_.emplace_back(readable(x, x.device().is_cpu() ? 16 : 8, problem.dtype)));
    heads.by_key_head = by_key_head;
    return heads;
  }

  IndexerLossProblem problem{};

 private:
  Tensor weights_;
  std::vector<Tensor> kept_;
};

std::vector<Tensor> gradients(const RuleContext& c) {
  const IndexerHeads indexer{c.saved[0], c.saved[1], c.saved[2]};
  const Tensor &lists = c.saved[3], &slopes = c.saved[4];
  const int64_t samples = lists.size(0), tokens = lists.size(1), width = indexer.keys.size(3);
  const bool on_gpu = lists.device().is_cuda();
  if (is_grad_enabled() || lists.numel() == 0 ||
      (on_gpu && (is_deterministic() || width > IndexerLossKernels::kWidestOnAGpu))) {
    return differentiate_definition(
        c, 3, [&](const std::vector<Tensor>& x) { return definition({x[0], x[1], x[2]}, lists, slopes); });
  }
  Arranged arranged(indexer, lists, slopes);
  IndexerLossProblem& p = arranged.problem;
  p.copies = on_gpu ? 1 : static_cast<int>(std::clamp<int64_t>(lists.numel() >> 14, 1, num_threads()));
  const Tensor upstream = packed(c.grad),
               all_passed = empty({samples, tokens, p.index_q.heads, p.index_q.width}, slopes.options());
  const Tensor key_grads = zeros({p.copies, samples, 1, tokens, p.index_k.width}, slopes.options());
  p.upstream = upstream.data_ptr(), p.passed_keys = all_passed.data_ptr(), p.key_grads = key_grads.data_ptr();
  kernels<IndexerLossKernels>(lists.device()).backward(p);

  const DType dtype = indexer.queries.dtype();
  const Tensor passed = narrowed(all_passed, -1, 0, width);
  const std::vector<Tensor> by_token = fuse_over(passed, [&] {
    return std::vector{to(passed * unsqueeze(indexer.weights, -1), dtype),
                       sum(passed * widened(transpose(indexer.queries, 1, 2)), -1)};
  });
  return {transpose(by_token[0], 1, 2), to(sum(narrowed(key_grads, -1, 0, width), 0), dtype), by_token[1]};
}

}  // namespace

Tensor indexer_losses(const IndexerHeads& indexer, const Tensor& q, const Tensor& k, const Tensor& lists) {
  const TensorOptions wide = indexer.weights.options();
  const Tensor losses = zeros(leading(lists.shape(), 1), wide), slopes = empty(lists.shape(), wide);
  if (lists.numel() > 0) {
    const Tensor scores = wide.device.is_cuda() ? empty(lists.shape(), wide) : Tensor();
    Arranged arranged(indexer, lists, slopes);
    IndexerLossProblem& p = arranged.problem;
    p.q = arranged.read(q), p.k = arranged.read(k, true), p.scale = default_scale(q);
    p.losses = losses.data_ptr(), p.scores = elements<void>(scores);
    kernels<IndexerLossKernels>(wide.device).forward(p);
  }
  const auto& [queries, keys, weights] = indexer;
  return record("indexer_loss", losses, {queries, keys, weights}, {queries, keys, weights, lists, slopes}, gradients);
}

}  // namespace lacuna::detail
