// Reads a tokenizer's files. What would change the ids is either followed or refused by name.

#include "examples/common/json_fields.h"
#include "examples/common/tokenizer.h"

namespace examples {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using std::int64_t;

/// GPT-2's pieces: contractions, and runs of letters, digits, other marks or blanks.
constexpr const char* kWords = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
constexpr const char* kEndOfText = "<|endoftext|>";

/// A stage of tokenizer.json is absent, one step, or a sequence of stages. Calls read(fields, type) on each step.
template <class Read>
void for_steps(const std::string& name, const json& stage, const char* list, const Read& read) {
  if (stage.is_null()) return;
  JsonFields step(name, stage);
  const std::string type = step["type"];
  if (type == "Sequence") {
    for (const json& inner : step[list]) for_steps(name, inner, list, read);
  } else {
    read(step, type);
  }
  step.refuse_the_rest();
}

json read_if_there(const fs::path& path) {
  return fs::exists(path) ? with_json(path, [](const json& root) { return root; }) : json::object();
}

/// A token is described by its spelling, or by an object.
json described(const json& token) { return token.is_object() ? token : json{{"content", token}}; }

/// The tokens that a file gives a role, such as "bos_token".
void read_roles(const json& root, json& roles) {
  for (const auto& [key, value] : root.items()) {
    const bool is_list = key.ends_with("_special_tokens") && value.is_structured();
    if (!is_list && !(key.ends_with("_token") && (value.is_string() || value.is_object()))) continue;
    for (const json& token : is_list ? value : json::array({value}))
      roles[is_list ? key + token.dump() : key] = described(token);
  }
}

}  // namespace

Tokenizer::Tokenizer(const fs::path& folder) {
  if (const fs::path path = folder / "tokenizer.json"; fs::exists(path)) {
    with_json(path, [&](const json& root) { read_tokenizer_json(JsonFields(path, root)); });
  } else {
    words_.emplace(kWords);
    with_json(folder / "vocab.json", [&](const json& root) { root.get_to(by_spelling_); });
    for (const std::string& line : read_lines(folder / "merges.txt")) {
      if (!line.starts_with("#version")) add_merge(line);
    }
  }
  try {
    read_settings(folder);
  } catch (const json::exception& error) {
    throw std::runtime_error("the tokenizer's settings in " + folder.string() + ": " + error.what());
  }
  index_tokens();
}

void Tokenizer::read_tokenizer_json(JsonFields file) {
  read_splitters(file);
  for_steps(file.name() + ": normalizer", file["normalizer"], "normalizers",
            [&](JsonFields& step, const std::string& type) {
              step.check(type == "NFC", "type");
              composes_ = true;
            });
  read_model(JsonFields(file.name() + ": model", file["model"]));
  for (const json& added : file["added_tokens"]) add_token(added, added.at("id"));
  read_template(file);
  // transformers pads and truncates only when a call asks for it, whatever the file says.
  file.ignore({"version", "decoder", "padding", "truncation"});
  file.refuse_the_rest();
}

void Tokenizer::read_splitters(JsonFields& file) {
  const std::string name = file.name() + ": pre_tokenizer";
  bool has_bytes = false;
  for_steps(name, file["pre_tokenizer"], "pretokenizers", [&](JsonFields& step, const std::string& type) {
    require(!has_bytes, name + ": " + type + " after ByteLevel is not supported");
    if (type == "ByteLevel") {
      has_bytes = true;
      adds_prefix_space_ = step.value("add_prefix_space", true);
      if (step.value("use_regex", true)) words_.emplace(kWords);
      step.ignore({"trim_offsets"});
    } else if (type == "Digits") {
      splitters_.emplace_back(step.value("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)");
    } else {
      step.check(type == "Split", "type");
      step.check(step["behavior"] == "Isolated", "behavior");
      step.check(step["pattern"].contains("Regex"), "pattern");
      splitters_.emplace_back(step["pattern"].at("Regex").get<std::string>());
      step.ignore({"invert"});  // The matches and what lies between them are isolated alike.
    }
  });
  require(has_bytes, name + " has no ByteLevel; SentencePiece's tokenizers are not supported");
}

void Tokenizer::read_model(JsonFields model) {
  model.expect("type", "BPE");
  model.check(model.value("dropout", 0.0) == 0, "dropout");
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"})
    model.check(model.value(key, std::string()).empty(), key);
  const bool has_fallback = model.value("byte_fallback", false);
  replaces_unknown_bytes_ = !model["unk_token"].is_null() || has_fallback;
  model.ignore({"fuse_unk"});
  prefers_whole_words_ = model.value("ignore_merges", false);
  model["vocab"].get_to(by_spelling_);
  for (const json& merge : model["merges"])
    add_merge(merge.is_string() ? merge.get<std::string>()
                                : merge.at(0).get<std::string>() + ' ' + merge.at(1).get<std::string>());
  model.refuse_the_rest();
}

void Tokenizer::read_template(JsonFields& file) {
  std::vector<int64_t>* side = &before_;
  const auto read = [&](JsonFields& step, const std::string& type) {
    if (type == "ByteLevel") return step.ignore({"add_prefix_space", "trim_offsets", "use_regex"});  // For offsets.
    step.check(type == "TemplateProcessing" && side == &before_, "type");
    for (const json& piece : step["single"]) {
      if (piece.contains("Sequence")) {
        step.check(std::exchange(side, &after_) == &before_ && piece.at("Sequence").at("id") == "A", "single");
        continue;
      }
      const std::string name = piece.at("SpecialToken").at("id");
      for (const json& token : step["special_tokens"].at(name).at("ids")) side->push_back(token);
    }
    step.check(side == &after_, "single");
    step.ignore({"pair", "special_tokens"});
  };
  for_steps(file.name() + ": post_processor", file["post_processor"], "processors", read);
}

void Tokenizer::read_settings(const fs::path& folder) {
  const bool has_json = fs::exists(folder / "tokenizer.json"), is_gpt2 = !has_json || by_spelling_.contains(kEndOfText);
  const json root = read_if_there(folder / "tokenizer_config.json");
  JsonFields settings(folder / "tokenizer_config.json", root);
  for (const char* key : {"split_special_tokens", "fix_mistral_regex"})
    settings.check(!settings.value(key, false), key);
  // In transformers, GPT-2's class lets this file overrule tokenizer.json. Other classes vary with the release.
  const bool adds_space = settings.value("add_prefix_space", adds_prefix_space_);
  require(adds_space == adds_prefix_space_ || !has_json ||
              settings.value<std::string>("tokenizer_class", is_gpt2 ? "GPT2" : "").starts_with("GPT2"),
          settings.name() + " and tokenizer.json disagree on add_prefix_space");
  adds_prefix_space_ = adds_space;

  json roles = json::object();
  for (const char* key : {"bos_token", "eos_token", "unk_token"}) {
    if (is_gpt2 && !root.contains(key)) roles[key] = described(kEndOfText);
  }
  read_roles(root, roles);
  std::map<int64_t, json> numbered;
  for (const auto& [number, token] : settings["added_tokens_decoder"].items()) numbered[json::parse(number)] = token;
  if (!root.contains("added_tokens_decoder")) {  // It took the place of these two files.
    read_roles(read_if_there(folder / "special_tokens_map.json"), roles);
    for (const auto& [spelling, token] : read_if_there(folder / "added_tokens.json").get<json::object_t>()) {
      const bool has_role =
          std::ranges::any_of(roles, [&](const json& role) { return role.at("content") == spelling; });
      if (!added_.contains(spelling)) numbered[token] = {{"content", spelling}, {"special", has_role}};
    }
  }
  for (const auto& [token, description] : numbered) add_token(description, token);
  for (json& role : roles) {
    const std::string spelling = role.at("content");
    role["special"] = true;
    if (!added_.contains(spelling)) add_token(role, by_spelling_.contains(spelling) ? token_for(spelling) : -1);
  }
  if (has_json) return;
  for (const auto& [key, side] :
       {std::pair<std::string, std::vector<int64_t>*>{"bos_token", &before_}, {"eos_token", &after_}}) {
    if (settings.value("add_" + key, false) && roles.contains(key)) *side = {added_token(roles[key].at("content"))};
  }
}

void Tokenizer::add_token(const json& description, int64_t token) {
  const std::string spelling = description.at("content");
  if (spelling.empty()) return;
  JsonFields fields("the added token " + spelling, description);
  if (token >= 0) {
    // transformers numbers the added tokens itself, so another id would not be the one that the model learned.
    const int64_t expected = added_.contains(spelling)         ? added_.at(spelling).token
                             : by_spelling_.contains(spelling) ? token_for(spelling)
                                                               : std::ssize(by_spelling_) + beyond_vocabulary_++;
    require(token == expected, fields.name() + " has the id " + std::to_string(token) +
                                   ", but transformers would give it " + std::to_string(expected));
  }
  const bool is_special = fields.value("special", false);
  added_[spelling] = {.token = token,
                      .strips_left = fields.value("lstrip", false),
                      .strips_right = fields.value("rstrip", false),
                      .is_single_word = fields.value("single_word", false),
                      .is_normalized = fields.value("normalized", !is_special)};
  if (added_[spelling].is_normalized) require_composed(spelling, fields.name());
  fields.ignore({"content", "id", "__type"});
  fields.refuse_the_rest();
}

void Tokenizer::add_merge(const std::string& line) {
  const std::size_t space = line.find(' ');
  require(space != std::string::npos, "the tokenizer's merge \"" + line + "\" is not two tokens");
  const std::string left = line.substr(0, space), right = line.substr(space + 1);
  // As in transformers, a merge that is listed twice takes its later rank.
  merges_[{token_for(left), token_for(right)}] = {merges_listed_++, token_for(left + right)};
}

}  // namespace examples
