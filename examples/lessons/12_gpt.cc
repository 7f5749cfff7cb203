// A GPT in one file.

#include <lacuna/lacuna.h>

#include <cmath>
#include <iomanip>
#include <iostream>
#include <sstream>

using namespace lacuna;

namespace {

constexpr std::string_view kAlphabet = "\n ,.abcdefghiklmnoprstwxy";
constexpr std::int64_t kLetters = kAlphabet.size(), kLength = 32;

// All 256 sentences of a tiny language, in a random order. Each row is a new line and then kLength letters' numbers.
Tensor sentences() {
  const std::vector<std::string> animals{"cat", "dog", "fox", "hen", "owl", "pig", "rat", "yak"};
  std::vector<std::int64_t> ids;
  for (const std::string& a : animals) {
    for (const char* verb : {" bites ", " hears ", " likes ", " meets "}) {
      for (const std::string& b : animals) {
        std::ostringstream line;
        line << '\n' << a << verb << b << ", so " << b << verb << a << '.';
        for (const char letter : line.str()) ids.push_back(kAlphabet.find(letter));
      }
    }
  }
  return index_select(tensor(ids, {256, kLength + 1}), 0, randperm(256));
}

// A name for each letter, to label a picture with.
std::vector<std::string> names_of(std::string_view letters) {
  std::vector<std::string> names;
  for (const char letter : letters) names.emplace_back(1, letter == '\n' ? '^' : letter == ' ' ? '_' : letter);
  return names;
}

constexpr std::int64_t kWidth = 32, kHeads = 4;

struct Block : nn::Module {
  Block() {
    add_module("qkv", qkv);
    add_module("mix", mix);
    add_module("mlp", mlp);
  }

  Tensor operator()(const Tensor& x) const {
    const std::int64_t batch = x.size(0), tokens = x.size(1);
    const Tensor by_head = transpose(reshape(qkv(rms_norm(x)), {batch, tokens, 3 * kHeads, -1}), 1, 2);
    const std::vector<Tensor> parts = split(by_head, kHeads, 1);
    const Tensor found = attention(parts[0], parts[1], parts[2], patterns::causal(tokens));
    const Tensor informed = x + mix(flatten(transpose(found, 1, 2), 2));
    return informed + mlp(rms_norm(informed));
  }

  nn::Linear qkv{kWidth, 3 * kWidth}, mix{kWidth, kWidth};
  nn::MLP mlp{kWidth, 2 * kWidth, kWidth};
};

struct Gpt : nn::Module {
  Gpt() {
    for (int i = 0; i < 2; ++i) blocks.emplace_back();
    add_module("letters", letters);
    add_module("places", places);
    add_module("blocks", blocks);
    add_module("head", head);
  }

  Tensor operator()(const Tensor& ids) const {
    Tensor x = letters(ids) + places(arange(ids.size(1)));
    for (const Block& block : blocks) x = block(x);
    return head(rms_norm(x));
  }

  Tensor loss(const Tensor& text) const {
    return cross_entropy((*this)(slice(text, 1, 0, kLength)), slice(text, 1, 1, kLength + 1));
  }

  nn::Embedding letters{kLetters, kWidth}, places{kLength, kWidth};
  nn::ModuleList<Block> blocks;
  nn::Linear head{kWidth, kLetters};
};

std::string spelled(const Tensor& ids) {
  std::string letters;
  for (const int id : ids.to_vector<int>()) letters += kAlphabet[id];
  return letters;
}

}  // namespace

int main() {
  const Tensor text = sentences(), seen = text[{0, 224}], unseen = text[{224, 256}];
  Gpt model;
  model.to(DType::f64);
  std::cout << "learns: " << trains_exactly(model.loss(seen[{0, 8}]), model.parameters()) << '\n';
  std::cout << "causal: " << is_causal(std::cref(model), slice(seen[{0, 2}], 1, 0, 8)) << '\n';
  {
    const KeepValues keep;
    save_html("12_gpt.html", Tape(model.loss(seen[{0, 1}]), model.parameters()));
  }

  constexpr int kSteps = 300;
  nn::AdamW optimizer(model.parameters());
  const nn::CosineSchedule schedule{.peak = 0.01, .warmup_steps = 20, .total_steps = kSteps};
  std::vector<double> losses;
  for (int step = 0; step < kSteps; ++step) {
    const Tensor loss = model.loss(index_select(seen, 0, randint(0, seen.size(0), {8})));
    optimizer.zero_grad();
    backward(loss);
    optimizer.set_learning_rate(schedule(step));
    optimizer.step();
    losses.push_back(loss.item<double>());
  }
  const std::vector<double> least(kSteps, std::log(256) / kLength);
  save_svg("12_gpt.svg", plots::Chart{.curves = {{"the batch's loss", losses}, {"the least possible", least}},
                                      .x_label = "step",
                                      .log_y = true});

  const NoGrad no_grad;
  std::cout << std::fixed << std::setprecision(2) << "loss on unseen sentences: " << model.loss(unseen).item<double>()
            << '\n';
  Tensor written = zeros({4, 1}, DType::i64);
  while (written.size(1) <= kLength) {
    const Tensor chances = softmax(select(model(written), 1, -1));
    written = cat({written, multinomial(chances, 1)}, 1);
  }
  std::cout << spelled(written) << '\n';

  const Tensor guesses = softmax(model(slice(unseen[{0, 1}], 1, 0, kLength))[0]);
  save_svg("12_gpt_guesses.svg", plots::HeatMap{.values = transpose(guesses, 0, 1),
                                                .x_label = "the letter that came",
                                                .y_label = "the guess",
                                                .columns = names_of(spelled(unseen[0]).substr(1)),
                                                .rows = names_of(kAlphabet)});
}
