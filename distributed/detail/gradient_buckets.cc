#include "lacuna/distributed/detail/gradient_buckets.h"

#include <algorithm>
#include <unordered_map>

#include "lacuna/engine/detail/hook_list.h"
#include "lacuna/engine/detail/node.h"
#include "lacuna/ops/in_place.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {

using std::int64_t;

namespace {

/// For each parameter, the step of the walk that completes its gradient. Those that it misses come last.
std::vector<int64_t> completion_times(const TensorMap& parameters, const Tensor& loss) {
  std::unordered_map<const GradSlot*, int64_t> last_use;
  int64_t step = 0;
  for (const Node* node : loss.requires_grad() ? nodes_behind(*impl(loss).slot) : std::vector<Node*>()) {
    for (const auto& input : node->inputs) last_use[input.get()] = step;
    ++step;
  }
  std::vector<int64_t> times;
  for (const auto& [name, parameter] : parameters)
    times.push_back(last_use.try_emplace(impl(parameter).slot.get(), step).first->second);
  return times;
}

}  // namespace

struct GradientBuckets::Arrival {
  Tensor operator()(const Tensor& gradient) const {
    if (owner->is_listening_) owner->arrive(*member, gradient);
    return {};
  }

  GradientBuckets* owner;
  Member* member;
};

GradientBuckets::GradientBuckets(std::shared_ptr<Communicator> ranks, const TensorMap& parameters,
                                 std::size_t of_parameters, const Tensor& loss,
                                 const distributed::DataParallelOptions& options)
    : fingerprint(of_parameters), ranks_(std::move(ranks)), overlaps_(options.overlap) {
  const std::vector<int64_t> times = ranks_->host().gathered(completion_times(parameters, loss));
  std::multimap<int64_t, Tensor> in_order;
  for (const auto& [name, parameter] : parameters) in_order.emplace(times[in_order.size()], parameter);

  for (const auto& [time, parameter] : in_order) {
    const TensorOptions wide(compute_dtype(parameter.dtype()), parameter.device());
    const auto has_room = [&](const Bucket& bucket) {
      return bucket.options.dtype == wide.dtype && bucket.options.device == wide.device &&
             (bucket.size + parameter.numel()) * element_size(wide.dtype) <= options.bucket_bytes;
    };
    if (buckets_.empty() || !has_room(buckets_.back())) buckets_.push_back({wide});
    members_.push_back({parameter, buckets_.size() - 1, buckets_.back().size});
    buckets_.back().size += parameter.numel();
    ++buckets_.back().members;
  }
}

GradientBuckets::~GradientBuckets() {
  for (Member& member : members_) member.hook.remove();
}

/// The program's own hooks may change the gradient, so they go first. A CapturedStep wants hooks to stay otherwise.
void GradientBuckets::listen_last(Member& member) {
  const auto hooks = hooks_of(*impl(member.parameter).slot);
  const Arrival* last = hooks.empty() ? nullptr : hooks.back()->target<Arrival>();
  if (last != nullptr && last->owner == this) return;
  member.hook.remove();
  member.hook = register_hook(member.parameter, Hook(Arrival{this, &member}));
}

Tensor GradientBuckets::place_of(const Member& member, const Tensor& flat) {
  return reshaped(narrowed(flat, 0, member.offset, member.parameter.numel()), member.parameter.shape());
}

void GradientBuckets::arrive(Member& member, const Tensor& fresh) {
  require(!std::exchange(member.has_arrived, true),
          "a gradient rule has walked to a parameter by itself, so DataParallel needs its option overlap = false");
  Bucket& bucket = buckets_[member.bucket];
  if (!bucket.own.defined()) bucket.own = empty({bucket.size}, bucket.options);
  const Tensor place = place_of(member, bucket.own), stored = member.parameter.grad();
  if (fresh.defined() && stored.defined()) {
    add_into(place, packed(fresh, bucket.options), packed(stored, bucket.options));
  } else if (fresh.defined() || stored.defined()) {
    copy(place, fresh.defined() ? fresh : stored);
  } else {
    fill(place, 0);
  }
  ++bucket.arrived;

  for (; sent_ < buckets_.size() && buckets_[sent_].arrived == buckets_[sent_].members; ++sent_) {
    Bucket& next = buckets_[sent_];
    next.total = empty_like(next.own);
    ranks_->agree(
        text("DataParallel's bucket ", sent_ + 1, " of ", buckets_.size(), overlaps_ ? ", with overlap" : ""));
    ranks_->carry(next.options.device, ranks_->ring_bytes(next.size * element_size(next.options.dtype)),
                  [&](Transport& transport) { transport.start_sum(next.own, next.total); });
  }
  ranks_->host().advance_sums();
}

void GradientBuckets::finish_sums() {
  for (std::size_t i = 0; i < sent_; ++i)
    ranks_->carry(buckets_[i].options.device, 0, [](Transport& transport) { transport.finish_sums(); });
}

void GradientBuckets::store_means() {
  std::vector<char> has_gradient;
  has_gradient.reserve(members_.size());
  for (const Member& member : members_) has_gradient.push_back(static_cast<char>(member.parameter.grad().defined()));
  ranks_->agree("the end of DataParallel::backward");
  const std::vector<char> on_all_ranks = ranks_->host().gathered(has_gradient);
  for (std::size_t i = 0; i < on_all_ranks.size(); ++i) has_gradient[i % members_.size()] |= on_all_ranks[i];

  finish_sums();
  for (Bucket& bucket : buckets_) {
    bucket.own = {};
    bucket.total *= 1.0 / ranks_->size;
  }
  for (std::size_t i = 0; i < members_.size(); ++i) {
    const Member& member = members_[i];
    if (has_gradient[i] == 0) continue;
    member.parameter.set_grad(packed(place_of(member, buckets_[member.bucket].total), member.parameter.dtype()));
  }
}

void GradientBuckets::average(const std::function<void()>& walk) {
  const auto empty_buckets = [this] {
    sent_ = 0;
    for (Member& member : members_) member.has_arrived = false;
    for (Bucket& bucket : buckets_) bucket = {bucket.options, bucket.size, bucket.members};
  };
  try {
    if (overlaps_) std::ranges::for_each(members_, [this](Member& member) { listen_last(member); });
    {
      const Override listening(is_listening_, true);
      walk();
    }
    for (Member& member : members_) {
      if (!member.has_arrived) arrive(member, {});
    }
    store_means();
  } catch (...) {
    // Every rank has agreed to the sums that have begun, so these end, unless a transfer itself has failed.
    if (!ranks_->is_broken()) finish_sums();
    empty_buckets();
    throw;
  }
  empty_buckets();
}

}  // namespace lacuna::detail
