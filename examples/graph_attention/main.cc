// Classifies the nodes of a graph with attention along its edges. Read models.h first.

#include <fstream>
#include <iomanip>
#include <memory>

#include "examples/common/command_line.h"
#include "examples/graph_attention/dataset.h"
#include "examples/graph_attention/models.h"

namespace graph_attention {
namespace {

struct Flags {
  std::optional<std::string> data;
  std::string model = "gat", device = "best", out = ".";
  int epochs = 1000;
  std::uint64_t seed = 0;
};

Tensor loss_on(const Tensor& nodes, const Tensor& scores, const Dataset& data) {
  return cross_entropy(index_select(scores, 0, nodes), index_select(data.labels, 0, nodes));
}

double accuracy_on(const Tensor& nodes, const Tensor& scores, const Dataset& data) {
  return mean(to(index_select(eq(argmax(scores, 1), data.labels), 0, nodes), DType::f64)).item<double>();
}

/// Returns the scores of the epoch with the least validation loss. The test nodes' labels play no part.
Tensor train(NodeClassifier& model, const Dataset& data, int epochs) {
  constexpr int kPatience = 100;
  constexpr double kPenalty = 5e-4;
  const TensorMap parameters = model.parameters();
  nn::AdamW optimizer(parameters, {.learning_rate = 0.005, .weight_decay = 0});
  Tensor best_scores;
  double best_loss = 0;
  for (int epoch = 1, best_epoch = 0; epoch <= epochs && epoch <= best_epoch + kPatience; ++epoch) {
    model.train();
    const Tensor loss = loss_on(data.train, model(data.features, data.edges), data);
    Tensor penalised = loss;
    for (const auto& [name, parameter] : parameters) penalised = penalised + kPenalty / 2 * sum(pow(parameter, 2));
    optimizer.zero_grad();
    backward(penalised);
    optimizer.step();

    const NoGrad no_grad;
    model.eval();
    const Tensor scores = model(data.features, data.edges);
    const double validation_loss = examples::unless_diverged(loss_on(data.validation, scores, data).item<double>());
    if (epoch == 1 || validation_loss < best_loss) {
      best_scores = scores;
      best_loss = validation_loss;
      best_epoch = epoch;
    }
    if (epoch == 1 || epoch % 50 == 0) {
      std::cout << "epoch " << epoch << "  loss " << loss.item<double>() << "  val_loss " << validation_loss
                << "  val_accuracy " << accuracy_on(data.validation, scores, data) << '\n'
                << std::flush;
    }
  }
  return best_scores;
}

/// Scores from the edges alone, along which the training labels spread (Zhou and others, 2004).
Tensor propagate_labels(const Dataset& data) {
  const CsrTensor adjacency(data.edges, ones({data.edges.nnz()}, data.labels.device()));
  const Tensor scale = rsqrt(sum(adjacency, 1)),
               known = to(one_hot(index_select(data.labels, 0, data.train), data.classes), DType::f32);
  const CsrTensor normalised = unsqueeze(scale, 1) * adjacency * scale;
  Tensor scores = zeros({scale.numel(), data.classes}, scale.options());
  for (int round = 0; round < 50; ++round) scores = index_add(0.9 * spmm(normalised, scores), 0, data.train, known);
  return scores;
}

void write_predictions(const std::filesystem::path& path, const Tensor& scores) {
  const TopK best = topk(softmax(scores), 1);
  const std::vector<float> probabilities = best.values.to_vector<float>();
  examples::set_aside(path);
  std::ofstream file(path);
  file << "node,class,probability\n";
  for (std::size_t node = 0; const int label : best.indices.to_vector<int>()) {
    file << node << ',' << label << ',' << probabilities[node] << '\n';
    ++node;
  }
  examples::require(file.flush().good(), "cannot write " + path.string());
  std::cout << "Wrote " << path.string() << '\n';
}

void run(const Flags& flags) {
  const Device device = Device::parse(flags.device);
  const Dataset data = flags.data ? load_dataset(examples::users_path(*flags.data), device) : generate_dataset(device);
  const std::int64_t features = data.features.shape()[1];
  const std::filesystem::path folder = examples::output_folder(flags.out);
  std::cout << flags.data.value_or(
                   "A generated graph, not real data (examples/graph_attention/planetoid.py fetches some)")
            << ":\n"
            << data.edges.shape()[0] << " nodes, " << data.edges.nnz() << " directed edges with self-loops, "
            << features << " features, " << data.classes << " classes; " << flags.model << " on " << device << '\n'
            << std::fixed << std::setprecision(3);

  manual_seed(flags.seed);
  std::unique_ptr<NodeClassifier> model;
  if (flags.model == "gat")
    model = std::make_unique<Gat>(features, data.classes);
  else
    model = std::make_unique<GraphTransformer>(features, data.classes);
  model->to(device);
  const Tensor scores = train(*model, data, flags.epochs);
  write_predictions(folder / "predicted_classes.csv", scores);

  const bool has_answers = data.test.numel() > 0;
  const auto report = [&](const char* name, const Tensor& found) {
    std::cout << name << (has_answers ? "test" : "val")
              << "_accuracy=" << accuracy_on(has_answers ? data.test : data.validation, found, data) << '\n';
  };
  report("commonest_class_", unsqueeze(bincount(index_select(data.labels, 0, cat({data.train, data.validation}))), 0));
  report("label_propagation_", propagate_labels(data));
  report("", scores);
}

void declare(CLI::App& app, Flags& flags) {
  app.description(
      "Classifies the nodes of a graph from a few labels, and ends with the accuracy on its test nodes, or without any "
      "on its validation nodes.");
  app.add_option("--data", flags.data, "A folder that planetoid.py wrote, or one like it (default: a generated graph)")
      ->type_name("DIR");
  app.add_option("--model", flags.model, "Additive or dot-product attention")
      ->check(CLI::IsMember({"gat", "transformer"}))
      ->capture_default_str();
  app.add_option("--epochs", flags.epochs, "At most; it stops after 100 without gain")
      ->check(CLI::Range(1, 1000000))
      ->capture_default_str();
  examples::add_common_flags(app, flags);
  app.add_option("--out", flags.out, "The folder for predicted_classes.csv")->type_name("DIR")->capture_default_str();
  app.footer(
      "The folder holds adjacency.mtx, whose edges are made symmetric and given self-loops; features.mtx, with a "
      "row for each node; and labels.npy, with each node's class from 0, or -1 if it is unknown. train.npy, "
      "val.npy and test.npy list node numbers from 0. The first two need labels, and the third may be left out.\n\n"
      "The epoch with the least validation loss is the one that is tested.");
}

}  // namespace
}  // namespace graph_attention

int main(int argc, char** argv) {
  return examples::run_main(argc, argv, "graph_attention", graph_attention::declare, graph_attention::run);
}
