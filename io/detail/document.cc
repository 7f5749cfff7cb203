#include "lacuna/io/detail/document.h"

#include <algorithm>

#include "lacuna/io/detail/lines.h"
#include "lacuna/sparse/pattern/pattern_impl.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

constexpr const char *kKindKey = "lacuna.kind", *kVersionKey = "lacuna.version";

Pattern pattern_of_runs(const Shape& shape, const Tensor& offsets, const Tensor& triples) {
  require(triples.dtype() == DType::i32 && triples.dim() == 2 && triples.size(1) == 3,
          "the runs must be i32 [count, 3]");
  const HostVector<int64_t> starts = host_indices(offsets, "run_offsets", triples.size(0) + 1);
  require(std::ssize(starts) - 1 == checked_pattern_shape(shape) && starts.front() == 0 &&
              starts.back() == triples.size(0) && std::ranges::is_sorted(starts),
          "run_offsets must rise from 0 to the number of runs, with one step for each row of ", shape);
  const auto* numbers = triples.data<int32_t>();
  return pattern_by_rows(shape, [&](RunRows& runs, int64_t row) {
    for (int64_t i = starts[row], next_free = 0; i < starts[row + 1]; ++i) {
      const Run run{numbers[3 * i], numbers[3 * i + 1], numbers[3 * i + 2]};
      require(run.first >= next_free && run.count > 0 && run.step > 0 && run.last() < shape[-1], "run ", i,
              " is out of order, or outside shape ", shape);
      runs.add(Run::of(run.first, run.count, run.step));
      next_free = run.last() + 1;
    }
  });
}

}  // namespace

Document Document::load(const std::filesystem::path& path, const std::string& kind) {
  Document document = read_safetensors(path);
  const std::string &found = document.metadata[kKindKey], &version = document.metadata[kVersionKey];
  require(!found.empty(), path, ": it holds plain tensors, not a ", kind, "; read it with load_safetensors");
  require(found == kind, path, ": it holds a ", excerpt(found), ", not a ", kind);
  bool is_known = false;
  for (int known = 1; known <= kVersion; ++known) is_known = is_known || version == text(known);
  require(is_known, path, ": it has format version ", excerpt(version), ", and this release reads up to ", kVersion,
          "; upgrade Lacuna");
  return document;
}

void Document::save(const std::filesystem::path& path, const std::string& kind) {
  metadata[kKindKey] = kind;
  metadata[kVersionKey] = text(kVersion);
  save_safetensors(path, tensors, metadata);
}

Tensor Document::tensor(const std::string& name) const {
  require(tensors.contains(name), "it has no tensor named ", name);
  return tensors.at(name);
}

Tensor Document::list(const std::string& name, DType dtype, int64_t length) const {
  Tensor x = tensor(name);
  require(x.dtype() == dtype && x.dim() == 1 && (length < 0 || x.numel() == length), name, " cannot be ", x.dtype(),
          " ", x.shape());
  return x;
}

void Document::put_generator(const std::string& name, const Generator& generator) {
  tensors[name] = lacuna::tensor({static_cast<int64_t>(generator.seed()), static_cast<int64_t>(generator.draws())});
}

Generator Document::generator(const std::string& name) const {
  const std::vector<int64_t> seed_and_draws = numbers(name, 2);
  return Generator(seed_and_draws[0], seed_and_draws[1]);
}

void Document::put_named(const TrainingState& state) {
  put_below(tensors, "tensors.", state.tensors);
  for (const auto& [name, generator] : state.generators) put_generator("generators." + name, generator);
  for (const auto& [name, pattern] : state.patterns) put_pattern("patterns." + name + ".", pattern);
}

void Document::read_named(TrainingState& state) const {
  for (const auto& [name, x] : below(tensors, "tensors.")) state.tensors[name] = x;
  for (const auto& [name, x] : below(tensors, "generators.")) state.generators[name] = generator("generators." + name);
  for (const auto& [name, x] : below(tensors, "patterns.")) {
    const std::string own = name.substr(0, name.rfind('.'));
    if (name.ends_with(".shape")) state.patterns.insert_or_assign(own, pattern("patterns." + own + "."));
  }
}

void Document::put_pattern(const std::string& prefix, const Pattern& pattern) {
  const PatternImpl& self = pattern.impl();
  tensors[prefix + "shape"] = lacuna::tensor(std::vector(self.shape.begin(), self.shape.end()));
  if (self.is_structured()) {
    tensors[prefix + "run_offsets"] = upload(self.runs().offsets(), DType::i64, Device::cpu());
    tensors[prefix + "runs"] =
        reshaped(upload(self.runs().runs(), DType::i32, Device::cpu()), {self.runs().runs().size(), 3});
  } else {
    tensors[prefix + "row_offsets"] = self.csr(self.device).offsets;
    tensors[prefix + "columns"] = self.csr(self.device).columns;
  }
}

Pattern Document::pattern(const std::string& prefix) const {
  const Shape shape(numbers(prefix + "shape"));
  if (tensors.contains(prefix + "runs"))
    return pattern_of_runs(shape, list(prefix + "run_offsets", DType::i64), tensor(prefix + "runs"));
  return Pattern::from_csr(tensor(prefix + "row_offsets"), tensor(prefix + "columns"), shape);
}

}  // namespace lacuna::detail
