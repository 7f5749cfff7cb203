// A traced function in simple ops, over a list of pairs. It serves attention's definition, and so higher derivatives.
// Each value is [E, 1] or [E, channels], or broadcasts to that.

#include "lacuna/engine/detail/walk.h"
#include "lacuna/ops/detail/vocabulary.h"
#include "lacuna/sparse/attention/function/traced.h"

namespace lacuna::detail {
namespace {

using Kind = PairStep::Kind;

/// Finds the values of steps from those that it is given.
class Values {
 public:
  Values(const PairTracer& tracer, Device device) : tracer_(tracer), device_(device) {}

  void give(int step, const Tensor& value) { known_[step] = to(detach(value), tracer_.steps[step].held); }

  Tensor operator()(int step) {
    if (!known_.contains(step)) known_[step] = compute(tracer_.steps[step]);
    return known_[step];
  }

 private:
  Tensor compute(const PairStep& step) {
    const auto input = [&](int i) { return (*this)(step.inputs[step.inputs[i] == kNoStep ? 0 : i]); };
    switch (step.kind) {
      case Kind::number: return full({1, 1}, step.number, {step.held, device_});
      case Kind::apply: {
        const Tensor a = input(0), b = input(1), c = input(2);
        return detail::evaluate(step.formula, {a, b, c});
      }
      case Kind::convert: return to(to(input(0), step.dtype), step.held);
      case Kind::spread: return expand(input(0), {input(0).size(0), tracer_.steps.program.channels});
      case Kind::reduce:
        return step.how == Combine::sum   ? sum(input(0), -1, {.keepdim = true})
               : step.how == Combine::max ? amax(input(0), -1, {.keepdim = true})
                                          : amin(input(0), -1, {.keepdim = true});
      default:  // A constant that the rule of a higher derivative has made.
        return to(reshape(detach(tracer_.reads.at(step.which).table), {1, -1}), step.held);
    }
  }

  const PairTracer& tracer_;
  Device device_;
  std::unordered_map<int, Tensor> known_;
};

}  // namespace

/// The values of the results, when the symbols have these values. Nothing is recorded.
std::vector<Tensor> TracedFunction::evaluate(const std::vector<int>& results, const std::vector<Tensor>& symbols,
                                             const std::vector<Tensor>& values) {
  const NoGrad unrecorded;
  Values value_of(tracer_, result_.device());
  for (std::size_t i = 0; i < symbols.size(); ++i) value_of.give(tracer_.step_of(symbols[i]), values[i]);
  std::vector<Tensor> found;
  found.reserve(results.size());
  for (const int step : results) found.push_back(value_of(step));
  return found;
}

/// Likewise as a node, whose rule traces the results' gradients and calls this again for those.
std::vector<Tensor> TracedFunction::call(const std::vector<Tensor>& results, const std::vector<Tensor>& symbols,
                                         const std::vector<Tensor>& values) {
  const auto fitted = [&](int step, const Tensor& like) {
    return tracer_.steps.fitted(step, compute_dtype(like.dtype()), like.numel() > 1);
  };
  std::vector<int> steps;
  steps.reserve(results.size());
  for (const Tensor& result : results) steps.push_back(fitted(tracer_.step_of(result), result));
  std::vector<Tensor> outs = evaluate(steps, symbols, values);
  for (std::size_t i = 0; i < outs.size(); ++i)
    outs[i] = cloned(broadcast(outs[i], {values[0].size(0), results[i].numel()}), results[i].options());

  return record(
      "traced function", outs, values, values, [self = shared_from_this(), results, symbols](const RuleContext& c) {
        const std::scoped_lock lock(self->mutex_);
        PairTracer& tracer = self->tracer_;
        std::vector<Tensor> given = symbols, their_values = c.saved, wanted, gradients;
        std::vector<int> places;
        {
          const GradMode recording(true);
          tracer.run([&] {
            Tensor total;
            for (std::size_t i = 0; i < results.size(); ++i) {
              if (!results[i].requires_grad()) continue;
              const int step = tracer.steps.emit({.kind = Kind::upstream,
                                                  .held = compute_dtype(results[i].dtype()),
                                                  .which = ++self->upstreams_,
                                                  .has_channels = results[i].numel() > 1});
              given.push_back(tracer.symbol(step, results[i].shape(), results[i].dtype(), true));
              their_values.push_back(c.grads[i]);
              const Tensor term = sum(to(results[i], self->result_.dtype()) * to(given.back(), self->result_.dtype()));
              total = total.defined() ? total + term : term;
            }
            if (!total.defined()) return;
            std::ranges::copy_if(symbols, std::back_inserter(wanted),
                                 [](const Tensor& x) { return x.requires_grad(); });
            Walk walk(total, {.create_graph = true}, {Targets::Kind::listed, wanted});
            walk.run();
            for (int i = 0; i < std::ssize(symbols); ++i) {
              if (!c.needs(i) || !walk.gradient_of(impl(symbols[i]).slot.get()).defined()) continue;
              gradients.push_back(tracer.symbol_for(walk.gradient_of(impl(symbols[i]).slot.get())));
              places.push_back(i);
            }
          });
        }
        Gradients all(symbols.size());
        if (!gradients.empty()) gradients = self->call(gradients, given, their_values);
        for (std::size_t i = 0; i < places.size(); ++i) all[places[i]] = gradients[i];
        return all;
      });
}

Tensor TracedFunction::on_pairs(const AttentionPair& at, std::vector<Tensor> inputs,
                                const std::vector<Tensor>& tables) {
  const std::scoped_lock lock(mutex_);
  const int64_t count = at.key.numel();
  std::vector<Tensor> symbols = inputs_, values = std::move(inputs);
  symbols.insert(symbols.end(), coordinates_.begin(), coordinates_.end());
  for (const Tensor& x : {at.batch, at.head, at.query + static_cast<double>(program_.query_offset), at.key})
    values.push_back(unsqueeze(x, -1));
  for (std::size_t i = 0; i < program_.reads.size(); ++i) {
    const PairTracer::Read& read = tracer_.reads[i];
    std::vector<Tensor> indices = evaluate(read.indices, symbols, values);
    for (Tensor& index : indices) index = expand(to(index, DType::i64), {count, 1});
    const Tensor& table = own(tables)[i];
    const Shape shape(count, read.symbol.numel());
    values.push_back(indices.empty() ? expand(flatten(table), shape) : reshape(take(table, indices), shape));
    symbols.push_back(read.symbol);
  }
  return flatten(call({result_}, symbols, values)[0]);
}

}  // namespace lacuna::detail
