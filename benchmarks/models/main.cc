// Times a whole step of each model, and prints its name, the milliseconds and the peak MiB.
// Usage: models cpu|cpu_bf16|cuda [NAME...]. If LACUNA_DUMP names a folder, it also saves there what compare_models.py
// needs.

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <set>

#include "benchmarks/models/models.h"

namespace lacuna::benchmarks {
namespace {

class Timer {
 public:
  Timer(Device device, DType dtype, std::string name) : device_(device), dtype_(dtype), name_(std::move(name)) {}

  void gpt2() const {
    const auto [layers, width, vocabulary, batch, length] = pick<5>({12, 768, 50304, 16, 1024}, {4, 256, 8192, 4, 256});
    WithPlaces model(layers, width, vocabulary, length, {.activation = gelu_tanh});
    const Pattern causal = patterns::causal(length);
    const Tensor tokens = draw(vocabulary, {batch, length}), targets = draw(vocabulary, {batch, length});
    train(model, {{"tokens", tokens}, {"targets", targets}}, [&] {
      return linear_cross_entropy(model.run(model.embedded(tokens, dtype()), causal), model.words, targets);
    });
  }

  /// BERT's layers, on a padded batch of which about 15% is to be guessed.
  void encoder() const {
    const auto [layers, width, vocabulary, batch, length] = pick<5>({12, 768, 30528, 32, 512}, {2, 128, 1024, 4, 128});
    WithPlaces model(layers, width, vocabulary, length, {.norm_place = nn::NormPlace::after_sum});
    const Pattern all = patterns::full(length, length);
    const Tensor tokens = draw(vocabulary, {batch, length});
    const Tensor is_real = arange(length, tokens.options()) < randint(length / 2, length, {batch, 1}, tokens.options());
    const Tensor targets = where(is_real & (rand(tokens.shape(), device_) < 0.15), tokens, -100);
    const AttentionOptions padding{.mask = reshape(is_real, {batch, 1, 1, length})};
    train(model, {{"tokens", tokens}, {"targets", targets}, {"is_real", is_real}}, [&] {
      return linear_cross_entropy(model.run(model.embedded(tokens, dtype()), all, padding), model.words, targets);
    });
  }

  void llama(const LlamaShape& shape, int64_t batch, int64_t length, int64_t window) const {
    Llama model(shape);
    const Pattern pattern = patterns::causal(length) & patterns::window(length, window - 1);
    const Tensor tokens = draw(shape.vocabulary, {batch, length}), targets = draw(shape.vocabulary, {batch, length});
    const nn::Rotary rotary(arange(length, tokens.options()), kHeadWidth);
    train(model, {{"tokens", tokens}, {"targets", targets}, {"window", tensor(window)}}, [&] {
      const Tensor x = fuse([&] { return to(embedding(tokens, model.words), dtype()); });
      return linear_cross_entropy(model.run(x, pattern, rotary), model.words, targets);
    });
  }

  /// One long text, with 16 heads on one key head. The method is dense, moba, nsa or dsa.
  void long_context(const std::string& method, int64_t length) const {
    LongContext model(device_.is_cuda() ? LlamaShape{4, 1024, 1, 2816, 256} : LlamaShape{1, 512, 1, 1408, 256}, method);
    const Pattern causal = patterns::causal(length);
    const Tensor tokens = draw(256, {1, length}), targets = draw(256, {1, length});
    const nn::Rotary rotary(arange(length, tokens.options()), kHeadWidth);
    train(model, {}, [&] {
      const Tensor x = model.run(fuse([&] { return to(embedding(tokens, model.words), dtype()); }), causal, rotary);
      Tensor loss = linear_cross_entropy(x, model.words, targets);
      for (const Tensor& own : std::exchange(model.indexers_losses, {})) loss = loss + own;
      return loss;
    });
  }

  void vit() const {
    const auto [layers, width, batch] = pick<3>({12, 384, 128}, {2, 128, 4});
    const Tensor patches = randn({batch, 196, 768}, {dtype(), device_}), targets = draw(1000, {batch});
    VisionTransformer model(layers, width, patches.shape(), 1000);
    const Pattern all = patterns::full(196, 196);
    train(model, {{"patches", patches}, {"targets", targets}},
          [&] { return cross_entropy(model(patches, all), targets); });
  }

  /// On a graph with hubs, as one of citations has.
  template <class Layer, class... Arguments>
  void graph_network(Arguments... arguments) const {
    const auto [nodes] = pick<1>({170000}, {5000});
    const Tensor cited = to(pow(rand({7 * nodes}, DType::f64), 3) * static_cast<double>(nodes - 1), DType::i64);
    const Pattern edges = patterns::with_self_loops(
        patterns::symmetrize(Pattern::from_coo(randint(0, nodes, {7 * nodes}), cited, {nodes, nodes})));
    const CsrTensor graph(edges, full({edges.nnz()}, 1.0 / 15, {dtype(), device_}));
    const Tensor features = randn({nodes, 128}, graph.options()), targets = draw(40, {nodes});
    GraphNetwork<Layer> model(arguments...);
    train(model, {{"features", features}, {"targets", targets}, {"rows", edges.rows()}, {"columns", edges.columns()}},
          [&] { return cross_entropy(model(features, graph), targets); });
  }

  void pair_block() const {
    const auto [length] = pick<1>({384}, {64});
    const Tensor pair = randn({1, length, length, 128}, {dtype(), device_});
    PairBlock model;
    train(model, {{"pair", pair}}, [&] {
      const Tensor z = model(pair);
      return fuse([&] { return mean(pow(to(z, DType::f32), 2)); });
    });
  }

  /// One token after a prompt of 512, with 16-bit weights on a GPU.
  void decode() const {
    constexpr int64_t kCapacity = 1280;
    Llama model(device_.is_cuda() ? LlamaShape{30, 576, 3, 1536, 49152} : LlamaShape{4, 256, 2, 704, 8192});
    model.to(dtype()), model.to(device_);
    const NoGrad no_grad;
    const Pattern causal = patterns::causal(kCapacity);
    std::vector<nn::KVCache> caches;
    while (caches.size() < model.blocks.size()) caches.emplace_back(kCapacity, device_);
    const Tensor prompt = draw(model.words.size(0), {1, 513});
    model.decode(slice(prompt, 1, 0, 512), causal, caches);
    Tensor token = slice(prompt, 1, 512, 513);
    dump(model, {{"tokens", prompt}, {"out", model.decode(token, causal, caches)}});
    CapturedStep step(device_, [&](const Tensor& last) { return argmax(model.decode(last, causal, caches), -1); });
    report([&] { token = step(token); });
  }

 private:
  template <std::size_t kCount>
  std::array<int64_t, kCount> pick(std::array<int64_t, kCount> on_a_gpu, std::array<int64_t, kCount> on_the_cpu) const {
    return device_.is_cuda() ? on_a_gpu : on_the_cpu;
  }

  DType dtype() const { return dtype_; }
  Tensor draw(int64_t count, const Shape& shape) const { return randint(0, count, shape, {DType::i64, device_}); }

  void dump(const nn::Module& model, TensorMap all) const {
    const char* folder = std::getenv("LACUNA_DUMP");
    if (folder == nullptr) return;
    all.merge(model.parameters(), "weights.");
    for (const auto& [name, weight] : model.parameters()) {
      if (weight.grad().defined()) all["gradients." + name] = weight.grad();
    }
    save_safetensors(std::filesystem::path(folder) / (name_ + ".safetensors"), all);
  }

  /// Forward, backward, clipping and AdamW.
  void train(nn::Module& model, TensorMap data, const std::function<Tensor()>& find_loss) const {
    model.to(device_);
    data["out"] = find_loss();
    backward(data["out"]);
    dump(model, std::move(data));
    nn::AdamW optimizer(model.parameters(), {.learning_rate = 1e-4});
    CapturedStep step(device_, [&] {
      optimizer.zero_grad();
      Tensor loss = find_loss();
      backward(loss);
      optimizer.clipped_step(1.0);
      return loss;
    });
    report([&] { step(); });
  }

  /// The median of five runs of calls back to back, each of about 50 ms.
  void report(const std::function<void()>& call) const {
    const auto milliseconds = [&](int calls) {
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < calls; ++i) call();
      synchronize(device_);
      return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count() / calls;
    };
    // A step is captured again at each power of two. The median passes over that if each run is one call.
    milliseconds(2);
    if (device_.is_cuda() && milliseconds(1) < 50) milliseconds(63);
    const int calls = std::clamp(static_cast<int>(50 / milliseconds(1)), 1, 100);
    std::array<double, 5> times{};
    for (double& time : times) time = milliseconds(calls);
    std::ranges::sort(times);
    std::cout << name_ << ' ' << times[2] << ' ' << (memory_stats(device_).peak >> 20) << '\n' << std::flush;
  }

  Device device_;
  DType dtype_;
  std::string name_;
};

void run(Device device, DType dtype, const std::set<std::string>& wanted) {
  const LlamaShape tiny{4, 256, 2, 704, 8192};
  const bool is_large = device.is_cuda();
  std::vector<std::pair<std::string, std::function<void(const Timer&)>>> all{
      {"gpt2", &Timer::gpt2},
      {"llama", [&](const Timer& t) { is_large ? t.llama({12, 768, 4, 2048, 32768}, 4, 4096, 1024) : void(); }},
      {"llama_tiny", [&](const Timer& t) { t.llama(tiny, is_large ? 32 : 4, 256, 256); }},
      {"encoder", &Timer::encoder},
      {"vit", &Timer::vit},
      {"pair_block", &Timer::pair_block},
      {"gcn", [](const Timer& t) { t.graph_network<GraphLayer>(false); }},
      {"graph_transformer", [](const Timer& t) { t.graph_network<GraphLayer>(true); }},
      {"gat", [](const Timer& t) { t.graph_network<GatLayer<nn::GATConv>>(); }},
      {"gatv2", [](const Timer& t) { t.graph_network<GatLayer<nn::GATv2Conv>>(); }},
      {"decode", &Timer::decode}};
  // These have no peer but the dense one among them, and run only when they are named.
  for (const int64_t length : {8, 16, 32, 128}) {
    for (const std::string method : {"dense", "moba", "nsa", "dsa"}) {
      if (const std::string name = method + '_' + std::to_string(length) + 'k'; wanted.contains(name))
        all.emplace_back(name, [=](const Timer& t) { t.long_context(method, 1024 * length); });
    }
  }
  for (const std::string& name : wanted) {
    if (std::ranges::none_of(all, [&](const auto& each) { return each.first == name; }))
      throw Error("there is no model named " + name);
  }
  for (const auto& [name, time] : all) {
    if (!wanted.empty() && !wanted.contains(name)) continue;
    manual_seed(0);
    empty_cache(device);
    reset_peak_memory(device);
    time(Timer(device, dtype, name));
  }
}

}  // namespace
}  // namespace lacuna::benchmarks

int main(int argc, char** argv) try {
  if (argc < 2) throw lacuna::Error("Usage: models cpu|cpu_bf16|cuda [NAME...]");
  const std::string place = argv[1];
  lacuna::benchmarks::run(lacuna::Device::parse(place == "cpu_bf16" ? "cpu" : place),
                          place == "cpu" ? lacuna::DType::f32 : lacuna::DType::bf16, {argv + 2, argv + argc});
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
