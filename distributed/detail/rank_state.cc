#include "lacuna/distributed/detail/rank_state.h"

#include <bit>

#include "lacuna/distributed/detail/inventory.h"
#include "lacuna/io/detail/document.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {

using std::int64_t;

namespace {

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
  put_below(all.tensors, "tensors.", state.tensors);
  for (const auto& [name, generator] : state.generators)
    all.tensors["generators." + name] =
        tensor({static_cast<int64_t>(generator.seed()), static_cast<int64_t>(generator.draws())});
  for (const auto& [name, words] : state.metadata)
    all.tensors["metadata." + name] = tensor(std::vector<std::uint8_t>(words.begin(), words.end()));
  for (const auto& [name, pattern] : state.patterns) all.put_pattern("patterns." + name + ".", pattern);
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

}  // namespace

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

  const auto numbers = [&](const std::string& name, int64_t count) {
    return own.list(name, DType::i64, count).to_vector<int64_t>();
  };
  if (changes.contains("data_position")) state.data_position = numbers("data_position", 1)[0];
  if (changes.contains("schedule")) state.schedule = schedule_of(numbers("schedule", -1));
  for (const auto& [name, x] : below(changes, "tensors.")) state.tensors[name] = x;
  for (const auto& [name, x] : below(changes, "generators.")) {
    const std::vector<int64_t> seed_and_draws = numbers("generators." + name, 2);
    state.generators[name] = Generator(seed_and_draws[0], seed_and_draws[1]);
  }
  for (const auto& [name, x] : below(changes, "metadata.")) {
    const auto bytes = own.list("metadata." + name, DType::u8).to_vector<std::uint8_t>();
    state.metadata[name].assign(bytes.begin(), bytes.end());
  }
  for (const auto& [name, x] : below(changes, "patterns.")) {
    const std::string pattern = name.substr(0, name.rfind('.'));
    if (name.ends_with(".shape")) state.patterns.insert_or_assign(pattern, own.pattern("patterns." + pattern + "."));
  }
  return result;
}

bool is_batch_statistic(const std::string& name) {
  return name.starts_with("buffers.") &&
         (name.ends_with(".running_mean") || name.ends_with(".running_var") || name.ends_with(".num_batches_tracked"));
}

}  // namespace lacuna::detail
