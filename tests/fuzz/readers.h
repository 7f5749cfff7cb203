#pragma once

#include <lacuna/lacuna.h>

#include <map>
#include <string>

namespace lacuna::test {

/// For each parser, the calls that a file is given to. Any result is right, and so is a lacuna::Error.
inline std::map<std::string, std::vector<void (*)(const std::filesystem::path&)>> readers() {
  using Path = const std::filesystem::path&;
  return {
      {"matrix_market",
       {[](Path path) { load_matrix_market(path); }, [](Path path) { load_matrix_market(path, DType::i32); }}},
      {"edge_list",
       {[](Path path) { load_edge_list(path); }, [](Path path) { load_edge_list(path, {100, 1, true, DType::i64}); },
        [](Path path) { load_named_edge_list(path); }}},
      {"npy", {[](Path path) { load_npy(path); }, [](Path path) { TokenList(path).read(); }}},
      {"npz", {[](Path path) { load_npz(path); }, [](Path path) { load_sparse_npz(path); }}},
      {"safetensors", {[](Path path) {
         const std::string kind = load_safetensors_metadata(path)["lacuna.kind"];
         if (kind.empty()) load_safetensors(path);
         if (kind == "pattern") load_pattern(path);
         if (kind == "CSR tensor") load_csr(path);
         if (kind == "block-sparse tensor") load_block_sparse(path);
         if (kind != "checkpoint") return;
         nn::Linear model(2, 1, {.bias = false});
         nn::AdamW optimizer(model.parameters());
         load_checkpoint(path, model, optimizer);
       }}},
  };
}

/// Returns how many of the calls refused the file.
inline int read_every_way(const std::string& parser, const std::filesystem::path& path) {
  static const auto kReaders = readers();
  const std::int64_t usual = memory_limit();
  set_memory_limit(memory_stats().allocated + (8 << 20));
  int refusals = 0;
  for (const auto read : kReaders.at(parser)) {
    try {
      read(path);
    } catch (const Error&) {
      ++refusals;
    }
  }
  set_memory_limit(usual);
  return refusals;
}

}  // namespace lacuna::test
