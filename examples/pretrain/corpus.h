#pragma once

#include <lacuna/io/tokens.h>
#include <sentencepiece_processor.h>

#include <filesystem>
#include <numbers>
#include <string>
#include <vector>

// From text files to files of tokens. Each file is a document, and its last tenth is held out.

namespace pretrain {

/// One file, or those below a folder in the order of their names, except hidden ones and those below `out`.
std::vector<std::string> read_documents(const std::filesystem::path& data, const std::filesystem::path& out);

/// Trains a tokenizer of about that many tokens, and writes it and the documents' tokens into the folder.
void write_corpus(const std::vector<std::string>& documents, std::int64_t vocabulary,
                  const std::filesystem::path& folder);

inline constexpr const char *kTokenizerFile = "tokenizer.model", *kTrainingFile = "training.npy",
                            *kHeldOutFile = "held_out.npy";

/// What write_corpus() has left in a folder.
struct Corpus {
  struct Part {
    lacuna::TokenList tokens;
    std::int64_t bytes = 0;

    /// From the mean loss of a token. Unlike that, it compares models whose tokenizers differ.
    double bits_per_byte(double nats) const {
      return nats / std::numbers::ln2 * static_cast<double>(tokens.size() - 1) / static_cast<double>(bytes);
    }
  };

  Corpus(const std::vector<std::string>& documents, const std::filesystem::path& folder);

  sentencepiece::SentencePieceProcessor tokenizer;
  Part training, held_out;
};

}  // namespace pretrain
