#include "examples/pretrain/corpus.h"

#include <sentencepiece_trainer.h>

#include <algorithm>
#include <array>
#include <unordered_set>

#include "examples/common/text_file.h"
#include "examples/pretrain/train.h"

namespace pretrain {
namespace {

namespace fs = std::filesystem;
using examples::require;

void check(const sentencepiece::util::Status& status) {
  if (!status.ok()) throw std::runtime_error(std::string("SentencePiece: ") + status.message());
}

/// The start of the character that holds that byte.
std::size_t character_at(std::string_view text, std::size_t at) {
  while (at < text.size() && (text[at] & 0xc0) == 0x80) --at;
  return at;
}

/// The part to train on, and the part to hold out.
std::array<std::string_view, 2> parts_of(std::string_view document) {
  const std::size_t cut = character_at(document, document.size() - document.size() / 10);
  return {document.substr(0, cut), document.substr(cut)};
}

int64_t bytes_in(const std::vector<std::string>& documents, int part) {
  int64_t bytes = 0;
  for (const std::string& document : documents) bytes += std::ssize(parts_of(document).at(part));
  return bytes;
}

/// SentencePiece passes over a sentence of more than 4,192 bytes, so it gets a few lines at a time.
std::vector<std::string_view> stretches_of(std::string_view text) {
  constexpr std::size_t kLongest = 4000;
  std::vector<std::string_view> stretches;
  for (; text.size() > kLongest; text.remove_prefix(stretches.back().size())) {
    const std::size_t line_end = text.rfind('\n', kLongest);
    stretches.push_back(text.substr(0, line_end == std::string::npos ? character_at(text, kLongest) : line_end + 1));
  }
  if (!text.empty()) stretches.push_back(text);
  return stretches;
}

/// With each line ending in \n.
std::string read_document(const fs::path& path) {
  std::string text = load_text(path);
  require(text.find('\0') == std::string::npos,
          path.string() + " holds a zero byte: it is not text, or is UTF-16 without a byte-order mark");
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '\r' && text[at + 1] != '\n') text[at] = '\n';
  }
  std::erase(text, '\r');
  return text;
}

std::string train_tokenizer(const std::vector<std::string>& documents, int64_t vocabulary) {
  constexpr int64_t kEnoughBytes = 8 << 20;
  const int64_t stride = 1 + bytes_in(documents, 0) / kEnoughBytes;
  std::vector<std::string> sentences;
  std::unordered_set<std::string_view> characters;
  for (int64_t count = 0; const std::string& document : documents) {
    for (const std::string_view stretch : stretches_of(parts_of(document)[0])) {
      if (count++ % stride != 0) continue;
      sentences.emplace_back(stretch);
      examples::for_characters(stretch, "the text", [&](std::string_view one) { characters.insert(one); });
    }
  }
  // Each byte and each common character takes a token, and Chinese has thousands of those.
  vocabulary = std::max(vocabulary, std::ssize(characters) / 64 * 64 + 512);
  // It tidies nothing and spells unknown characters in bytes, so the model has to predict all of the text.
  const std::string options =
      "--model_type=bpe --byte_fallback=true --normalization_rule_name=identity --remove_extra_whitespaces=false "
      "--add_dummy_prefix=false --allow_whitespace_only_pieces=true --character_coverage=0.9999 --split_digits=true "
      "--hard_vocab_limit=false --eos_id=-1 --bos_id=" +
      std::to_string(kSeparator) + " --vocab_size=" + std::to_string(vocabulary);
  sentencepiece::SetMinLogLevel(2);  // Errors only.
  std::string model;
  check(sentencepiece::SentencePieceTrainer::Train(options, sentences, &model));
  return model;
}

}  // namespace

std::vector<std::string> read_documents(const fs::path& data, const fs::path& out) {
  require(fs::exists(data), data.string() + " does not exist");
  std::vector<fs::path> paths;
  if (fs::is_directory(data)) {
    const auto is_out = [&](const fs::path& path) { return fs::exists(out) && fs::equivalent(path, out); };
    require(!is_out(data), "--out must not be the folder of the text");
    for (fs::recursive_directory_iterator entry(data); entry != end(entry); ++entry) {
      if (entry->path().filename().string().starts_with('.') || (entry->is_directory() && is_out(*entry))) {
        entry.disable_recursion_pending();
      } else if (entry->is_regular_file()) {
        paths.push_back(*entry);
      }
    }
    std::ranges::sort(paths);
  } else {
    paths.push_back(data);
  }
  std::vector<std::string> documents(paths.size());
  std::ranges::transform(paths, documents.begin(), read_document);
  std::erase(documents, "");
  require(!documents.empty(), data.string() + " is empty");
  const int64_t held_out = bytes_in(documents, 1);
  require(held_out >= 100, data.string() + " is too short: the tenth that is held out needs 100 bytes, and has " +
                               std::to_string(held_out));
  return documents;
}

void write_corpus(const std::vector<std::string>& documents, int64_t vocabulary, const fs::path& folder) {
  const std::string model = train_tokenizer(documents, vocabulary);
  save_text(folder / kTokenizerFile, model);
  sentencepiece::SentencePieceProcessor tokenizer;
  check(tokenizer.LoadFromSerializedProto(model));
  for (const int part : {0, 1}) {
    TokenWriter writer(folder / (part == 0 ? kTrainingFile : kHeldOutFile), tokenizer.GetPieceSize());
    std::vector<int> tokens;
    for (const std::string& document : documents) {
      writer.append(std::array{kSeparator});
      for (const std::string_view stretch : stretches_of(parts_of(document).at(part))) {
        check(tokenizer.Encode(stretch, &tokens));
        writer.append(tokens);
      }
    }
    writer.commit();
  }
}

Corpus::Corpus(const std::vector<std::string>& documents, const fs::path& folder)
    : training{TokenList(folder / kTrainingFile), bytes_in(documents, 0)},
      held_out{TokenList(folder / kHeldOutFile), bytes_in(documents, 1)} {
  check(tokenizer.Load((folder / kTokenizerFile).string()));
}

}  // namespace pretrain
