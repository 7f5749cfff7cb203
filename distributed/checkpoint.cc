#include "lacuna/distributed/checkpoint.h"

#include <bit>
#include <iomanip>
#include <locale>
#include <set>
#include <sstream>

#include "lacuna/distributed/detail/generators.h"
#include "lacuna/io/detail/document.h"
#include "lacuna/nn/detail/state_checks.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::distributed {

using namespace detail;

namespace {

/// With the number of a rank other than 0, the name of its default generator. With a dot after that, the prefix of
/// the tensors that hold its changes to rank 0's state.
constexpr const char* kRank = "distributed.rank.";
/// How far the run had come when the ranks saved these. A program without ranks may carry them on into its own files.
constexpr const char* kProgress = "distributed.rank.progress";

/// What ranks tell each other of a tensor, to find out whether theirs are the same bit for bit.
struct TensorSummary {
  DType dtype;
  Shape shape;
  std::size_t hash;

  bool operator==(const TensorSummary&) const = default;
};

using Inventory = std::map<std::string, TensorSummary>;

std::string listing_of(const TensorMap& tensors) {
  std::ostringstream listing;
  listing.imbue(std::locale::classic());
  for (const auto& [name, x] : tensors) {
    require_defined(x, name.c_str());
    const Tensor host = packed(x, {x.dtype(), Device::cpu()});
    const std::string_view bytes(elements<char>(host), x.numel() * element_size(x.dtype()));
    listing << std::quoted(name) << ' ' << std::hash<std::string_view>()(bytes) << ' ' << static_cast<int>(x.dtype())
            << ' ' << x.dim() << ' ';
    for (const int64_t size : x.shape()) listing << size << ' ';
  }
  return listing.str();
}

Inventory inventory_in(const std::string& words) {
  std::istringstream listing(words);
  listing.imbue(std::locale::classic());
  Inventory inventory;
  std::string name;
  std::size_t hash = 0, dims = 0;
  for (int dtype = 0; listing >> std::quoted(name) >> hash >> dtype >> dims;) {
    std::vector<int64_t> sizes(dims);
    for (int64_t& size : sizes) listing >> size;
    inventory.emplace(name, TensorSummary{static_cast<DType>(dtype), sizes, hash});
  }
  return inventory;
}

/// Collective: of the tensors that `own` gives on each rank, in order. A failure on one rank is an Error on all. A lone
/// rank has none to differ from, and lists nothing.
std::vector<Inventory> inventories(Communicator& ranks, const std::function<TensorMap()>& own) {
  if (ranks.size == 1) return {Inventory()};
  std::string listing;
  ranks.share_failure([&] { listing = listing_of(own()); });
  std::vector<Inventory> all;
  for (const std::string& words : ranks.gathered_words(listing)) all.push_back(inventory_in(words));
  return all;
}

/// The names that only one has, or under which they have different tensors.
std::set<std::string> differences(const Inventory& a, const Inventory& b) {
  std::set<std::string> names;
  for (const Inventory* each : {&a, &b}) {
    for (const auto& [name, summary] : *each) {
      if (!a.contains(name) || !b.contains(name) || a.at(name) != b.at(name)) names.insert(name);
    }
  }
  return names;
}

/// What may differ between the ranks of a run, beside their default generators.
struct RankState {
  TrainingState state;
  TensorMap buffers;
};

using Schedule = decltype(TrainingState::schedule);

/// The peak, the steps of warm-up, and for a cosine the total steps and the floor. Rates are given by their bits.
std::vector<int64_t> numbers_of(const Schedule& schedule) {
  const auto bits = [](double rate) { return std::bit_cast<int64_t>(rate); };
  if (const auto* warmup = std::get_if<nn::WarmupSchedule>(&schedule))
    return {bits(warmup->peak), warmup->warmup_steps};
  if (const auto* cosine = std::get_if<nn::CosineSchedule>(&schedule))
    return {bits(cosine->peak), cosine->warmup_steps, cosine->total_steps, bits(cosine->floor)};
  return {};
}

Schedule schedule_of(const std::vector<int64_t>& numbers) {
  const auto rate = [&](int at) { return std::bit_cast<double>(numbers[at]); };
  if (numbers.size() == 2) return nn::WarmupSchedule{rate(0), numbers[1]};
  if (numbers.size() == 4) return nn::CosineSchedule{rate(0), numbers[1], numbers[2], rate(3)};
  require(numbers.empty(), "a schedule cannot have ", numbers.size(), " numbers");
  return {};
}

TensorMap as_tensors(const RankState& own) {
  const TrainingState& state = own.state;
  Document all{{{"data_position", tensor({state.data_position})}, {"schedule", tensor(numbers_of(state.schedule))}}};
  put_below(all.tensors, "buffers.", own.buffers);
  all.put_named(state);
  for (const auto& [name, words] : state.metadata)
    all.tensors["metadata." + name] = tensor(std::vector<std::uint8_t>(words.begin(), words.end()));
  return all.tensors;
}

/// The tensors of a pattern change together.
std::string item_of(const std::string& name) {
  return name.starts_with("patterns.") ? name.substr(0, name.rfind('.')) : name;
}

/// Room for the tensors of the items in which `other` differs, and a mark for each that it lacks.
TensorMap room_for_changes(const Inventory& first, const Inventory& other, bool allocates) {
  TensorMap changes;
  std::set<std::string> items;
  for (const std::string& name : differences(first, other)) {
    items.insert(item_of(name));
    if (!other.contains(name)) changes["lacks." + item_of(name)] = empty({0});
  }
  for (const auto& [name, summary] : other) {
    if (items.contains(item_of(name))) changes[name] = allocates ? empty(summary.shape, summary.dtype) : Tensor();
  }
  return changes;
}

/// Collective. On rank 0, returns for each rank the tensors that say how its state differs from rank 0's. They are
/// stored in checkpoints, so their names and layouts must stay readable.
std::vector<TensorMap> gather_changes(Communicator& ranks, const RankState& own) {
  std::vector<TensorMap> changes(ranks.size);
  TensorMap tensors;
  const std::vector<Inventory> all = inventories(ranks, [&] { return tensors = as_tensors(own); });
  ranks.share_failure([&] {
    for (int rank = 1; rank < ranks.size; ++rank) {
      if (ranks.rank == 0 || ranks.rank == rank) changes[rank] = room_for_changes(all[0], all[rank], ranks.rank == 0);
    }
  });
  ranks.carry(Device::cpu(), 0, [&](Transport& /*mpi*/) {
    for (int rank = 1; rank < ranks.size; ++rank) {
      for (const auto& [name, room] : changes[rank]) {
        if (all[rank].contains(name)) ranks.host().pass(ranks.rank == 0 ? room : tensors.at(name), rank, 0);
      }
    }
  });
  return changes;
}

/// Rank 0's state with one rank's changes. The buffers are only those that have changed.
RankState with_changes(TrainingState first, const TensorMap& changes) {
  const Document own{changes};
  RankState result{std::move(first), below(changes, "buffers.")};
  TrainingState& state = result.state;
  const auto drop_lacking = [&](auto& member, const std::string& prefix) {
    for (const auto& [name, mark] : below(changes, "lacks." + prefix)) member.erase(name);
  };
  drop_lacking(state.tensors, "tensors.");
  drop_lacking(state.generators, "generators.");
  drop_lacking(state.metadata, "metadata.");
  drop_lacking(state.patterns, "patterns.");

  if (changes.contains("data_position")) state.data_position = own.numbers("data_position", 1)[0];
  if (changes.contains("schedule")) state.schedule = schedule_of(own.numbers("schedule"));
  own.read_named(state);
  for (const auto& [name, x] : below(changes, "metadata.")) {
    const auto bytes = own.list("metadata." + name, DType::u8).to_vector<std::uint8_t>();
    state.metadata[name].assign(bytes.begin(), bytes.end());
  }
  return result;
}

/// Whether the change of that name is only to the statistics of a BatchNorm, of which any rank's serve all.
bool is_batch_statistic(const std::string& name) {
  return name.starts_with("buffers.") &&
         (name.ends_with(".running_mean") || name.ends_with(".running_var") || name.ends_with(".num_batches_tracked"));
}

std::vector<int64_t> progress_of(const TrainingState& state) { return {state.step, state.data_position}; }

void drop_ranks(TrainingState& state) {
  const auto is_a_ranks = [](const auto& named) { return named.first.starts_with(kRank); };
  std::erase_if(state.generators, is_a_ranks);
  std::erase_if(state.tensors, is_a_ranks);
}

/// Collective. The file has one copy of the parameters and the optimizer, and one shape for each buffer.
void require_same_copies(Communicator& ranks, const nn::Module& model, const nn::Optimizer& optimizer,
                         CheckpointOptions options, const char* advice) {
  const std::vector<Inventory> all = inventories(ranks, [&] {
    TensorMap shared;
    put_below(shared, "parameter ", options.learnable_only ? model.learnable_parameters() : model.parameters());
    put_below(shared, "optimizer's ", optimizer.state());
    for (const auto& [name, x] : model.buffers()) {
      const Shape shape = x.shape();
      shared["shape of " + name] = tensor(std::vector(shape.begin(), shape.end()));
    }
    return shared;
  });
  for (int rank = 1; rank < ranks.size; ++rank) {
    const std::set<std::string> names = differences(all[0], all[rank]);
    if (names.empty()) continue;
    const std::string rate = "optimizer's learning_rate";
    fail("rank ", rank, " differs from rank 0 in the ", names.contains(rate) ? rate : *names.rbegin(), "; ", advice);
  }
}

/// This rank's part of what the file holds.
RankState own_part(const TrainingState& whole, const Communicator& ranks) {
  int saved_by = 1;
  while (whole.generators.contains(text(kRank, saved_by))) ++saved_by;
  TrainingState first = whole;
  drop_ranks(first);
  const auto changes_of = [&](int rank) { return below(whole.tensors, text(kRank, rank, ".")); };
  if (saved_by == ranks.size) return with_changes(first, changes_of(ranks.rank));
  for (int rank = 1; rank < saved_by; ++rank) {
    for (const auto& [name, x] : changes_of(rank))
      require(is_batch_statistic(name), "the file is from ", saved_by, " ranks that differ in ", name, ", so ",
              ranks.size, " cannot go on from it; load_checkpoint without the World gives rank 0's state");
  }
  return {first, {}};
}

}  // namespace

void save_checkpoint(const std::filesystem::path& path, const World& world, const nn::Module& model,
                     const nn::Optimizer& optimizer, const TrainingState& state, CheckpointOptions options) {
  const OpScope scope("save_checkpoint");
  Communicator& ranks = *world.impl();
  ranks.agree(text("save_checkpoint for step ", state.step));
  if (ranks.data_parallel_models > 0) require_separate_seeds(ranks);
  require_same_copies(ranks, model, optimizer, options,
                      "the copies stay the same only if each step follows a DataParallel's backward, and every rank's "
                      "optimizer has the same settings");
  RankState own{state, model.buffers()};
  drop_ranks(own.state);
  const std::vector<Generator> generators = default_generators(ranks);
  const std::vector<TensorMap> changes = gather_changes(ranks, own);
  ranks.share_failure([&] {
    if (ranks.rank != 0) ModuleChecks::require_savable(model, own.buffers);  // Saving looks only at rank 0's.
  });
  ranks.share_failure([&] {
    if (ranks.rank != 0) return;
    TrainingState& whole = own.state;
    for (int rank = 1; rank < ranks.size; ++rank) {
      whole.generators[text(kRank, rank)] = generators[rank];
      put_below(whole.tensors, text(kRank, rank, "."), changes[rank]);
    }
    if (ranks.size > 1) whole.tensors[kProgress] = tensor(progress_of(state));
    lacuna::save_checkpoint(path, model, optimizer, whole, options);
  });
}

TrainingState load_checkpoint(const std::filesystem::path& path, const World& world, nn::Module& model,
                              nn::Optimizer& optimizer, CheckpointOptions options) {
  const OpScope scope("load_checkpoint");
  Communicator& ranks = *world.impl();
  ranks.agree("load_checkpoint");
  // On several machines, one may lack the file or have an older one. That is found before any rank is changed.
  TrainingState whole;
  RankState own;
  ranks.share_failure([&] {
    whole = lacuna::load_checkpoint(path);
    const auto saved_at = whole.tensors.find(kProgress);
    if (saved_at != whole.tensors.end() && saved_at->second.to_vector<int64_t>() != progress_of(whole))
      drop_ranks(whole);
    own = own_part(whole, ranks);
  });
  ranks.agree(text("load_checkpoint, with a file from step ", whole.step));
  ranks.share_failure([&] {
    lacuna::load_checkpoint(path, model, optimizer, options);
    model.load(own.buffers, {.strict = false});
  });
  require_same_copies(ranks, model, optimizer, options, "they have read different files");

  ranks.restored_buffers.clear();
  for (const auto& [name, x] : model.buffers()) {
    if (own.buffers.contains(name)) ranks.restored_buffers.push_back(x);
  }
  const auto saved = whole.generators.find(text(kRank, ranks.rank));
  default_generator() =
      saved != whole.generators.end() ? saved->second : generator_for(ranks.rank, default_generator());
  if (ranks.data_parallel_models > 0) separate_seeds(ranks);
  return own.state;
}

}  // namespace lacuna::distributed
