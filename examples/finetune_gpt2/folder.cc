#include "examples/finetune_gpt2/folder.h"

#include "examples/common/model_folder.h"

namespace gpt2 {
namespace {

namespace fs = std::filesystem;
using examples::require;

constexpr const char* kPrefix = "transformer.";

std::string their_name(std::string name) {
  for (const auto& [ours, theirs] :
       std::initializer_list<std::pair<std::string_view, const char*>>{{"norm1.", "ln_1."},
                                                                       {"norm2.", "ln_2."},
                                                                       {"self_attn.in_proj_", "attn.c_attn."},
                                                                       {"self_attn.out_proj.", "attn.c_proj."},
                                                                       {"fc1.", "c_fc."},
                                                                       {"fc2.", "c_proj."}}) {
    if (const std::size_t at = name.find(ours); at != std::string::npos) name.replace(at, ours.size(), theirs);
  }
  return name;
}

/// Their blocks keep a weight as [in, out], and ours as [out, in]. For a square one, no check of shapes would tell.
Tensor in_other_layout(const std::string& name, const Tensor& x) {
  return name.starts_with("h.") && x.dim() == 2 ? transpose(detach(x), 0, 1) : x;
}

}  // namespace

Config read_config(const fs::path& folder) {
  return examples::with_config(folder, [](examples::JsonFields& file) {
    file.expect("model_type", "gpt2");
    for (const char* key : {"scale_attn_weights", "tie_word_embeddings"}) file.expect(key, true);
    for (const char* key : {"scale_attn_by_inverse_layer_idx", "add_cross_attention"}) file.expect(key, false);
    const std::string activation = file.value<std::string>("activation_function", "gelu_new");
    if (activation != "gelu" && activation != "gelu_pytorch_tanh") file.expect("activation_function", "gelu_new");
    file.expect("n_special", 0);
    file.ignore({"n_ctx", "summary_*", "predict_special_tokens", "reorder_and_upcast_attn", "attn_pdrop"});
    return Config{.vocabulary = file.size("vocab_size"),
                  .positions = file.size("n_positions"),
                  .layers = file.size("n_layer"),
                  .heads = file.size("n_head"),
                  .width = file.size("n_embd"),
                  .hidden = file.size("n_inner", 4 * file.size("n_embd")),
                  .eps = file.value("layer_norm_epsilon", 1e-5),
                  .embedding_dropout = file.value("embd_pdrop", 0.1),
                  .dropout = file.value("resid_pdrop", 0.1),
                  .has_exact_gelu = activation == "gelu"};
  });
}

void load_weights(Model& model, const fs::path& folder) {
  TensorMap stored = examples::read_weights(folder), weights;
  const std::string prefix = stored.contains("wpe.weight") ? "" : kPrefix;
  // Of the two names of the tied weight, a file may keep either.
  if (stored.contains("lm_head.weight")) stored.try_emplace(prefix + "wte.weight", stored.at("lm_head.weight"));
  for (const auto& [name, parameter] : model.parameters()) {
    const auto found = stored.extract(prefix + their_name(name));
    require(!found.empty(), "the weights in " + folder.string() + " lack " + their_name(name));
    weights[name] = in_other_layout(name, found.mapped());
  }
  for (const auto& [name, x] : stored) {
    const bool is_mask = name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
    require(is_mask || (name == "lm_head.weight" && equal(x, weights.at("wte.weight"))),
            "the weights in " + folder.string() + " have " + name + ", which config.json's model lacks");
  }
  model.load(weights);
}

void export_folder(const Model& model, const fs::path& original, const fs::path& folder) {
  TensorMap weights;
  for (const auto& [name, parameter] : model.parameters())
    weights[kPrefix + their_name(name)] = in_other_layout(name, parameter);
  examples::write_folder(weights, original, folder);
}

}  // namespace gpt2
