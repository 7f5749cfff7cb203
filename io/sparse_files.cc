#include "lacuna/io/sparse_files.h"

#include "lacuna/io/detail/document.h"
#include "lacuna/io/detail/files.h"
#include "lacuna/sparse/pattern/tile_layout.h"

namespace lacuna {

using namespace detail;

namespace {

constexpr const char *kPattern = "pattern", *kCsr = "CSR tensor", *kBlocks = "block-sparse tensor";

void save(const std::filesystem::path& path, const char* kind, const Pattern& pattern, const TensorMap& tensors) {
  Document document{tensors};
  document.put_pattern("pattern.", pattern);
  document.save(path, kind);
}

}  // namespace

void save_pattern(const std::filesystem::path& path, const Pattern& pattern) {
  const OpScope scope("save_pattern");
  save(path, kPattern, pattern, {});
}

Pattern load_pattern(const std::filesystem::path& path) {
  const OpScope scope("load_pattern");
  const Document document = Document::load(path, kPattern);
  return blaming(path, [&] { return document.pattern("pattern."); });
}

void save_csr(const std::filesystem::path& path, const CsrTensor& x) {
  const OpScope scope("save_csr");
  save(path, kCsr, x.pattern(), {{"values", x.values()}});
}

CsrTensor load_csr(const std::filesystem::path& path) {
  const OpScope scope("load_csr");
  const Document document = Document::load(path, kCsr);
  return blaming(path, [&] { return CsrTensor(document.pattern("pattern."), document.tensor("values")); });
}

void save_block_sparse(const std::filesystem::path& path, const BlockSparseTensor& x) {
  const OpScope scope("save_block_sparse");
  save(path, kBlocks, x.pattern().pattern(), {{"values", x.values()}});
}

BlockSparseTensor load_block_sparse(const std::filesystem::path& path) {
  const OpScope scope("load_block_sparse");
  const Document document = Document::load(path, kBlocks);
  return blaming(path, [&] {
    const Tensor values = document.tensor("values");
    require(values.dim() >= 3 && values.size(-1) >= 1 && values.size(-1) <= INT32_MAX, "values has shape ",
            values.shape(), ", not [..., tiles, side, side]");
    const Pattern pattern = document.pattern("pattern.");
    const auto side = static_cast<int>(values.size(-1));
    // A few runs can claim billions of tiles, but the file holds the values of every one.
    require(values.numel() == 0 || pattern.nnz() <= values.numel(), "its pattern has more entries than it has values");
    return BlockSparseTensor(BlockPattern(pattern, side), values);
  });
}

}  // namespace lacuna
