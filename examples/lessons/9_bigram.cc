// A language model that sees one letter.

#include <lacuna/lacuna.h>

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

}  // namespace

int main() {
  const Tensor text = sentences();
  const Tensor now = flatten(slice(text, 1, 0, kLength)), next = flatten(slice(text, 1, 1, kLength + 1));

  const Tensor table = zeros({kLetters, kLetters}, DType::f64).requires_grad(true);
  nn::SGD optimizer({table}, {.learning_rate = 30});
  std::cout << std::fixed << std::setprecision(2);
  for (int step = 0; step <= 150; ++step) {
    const Tensor loss = cross_entropy(embedding(now, table), next);
    optimizer.zero_grad();
    backward(loss);
    optimizer.step();
    if (step % 50 == 0) std::cout << "step " << step << ": loss " << loss.item<double>() << '\n';
  }

  const auto marks = [](const Tensor& ids) { return to(one_hot(ids, kLetters), DType::f64); };
  const Tensor counts = matmul(transpose(marks(now), 0, 1), marks(next));
  std::cout << "by counting: loss " << cross_entropy(embedding(now, log(counts + 1e-9)), next).item<double>() << "\n\n";

  const Tensor chances = softmax(detach(table));
  for (std::int64_t letter = 0; kAlphabet[letter] != '.';) {
    letter = multinomial(chances[letter], 1).item<std::int64_t>();
    std::cout << kAlphabet[letter];
  }
  std::cout << '\n';
  save_svg("9_bigram.svg", plots::HeatMap{.values = chances,
                                          .x_label = "the next letter",
                                          .y_label = "this letter",
                                          .columns = names_of(kAlphabet),
                                          .rows = names_of(kAlphabet)});
}
