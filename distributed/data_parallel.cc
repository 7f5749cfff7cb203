#include "lacuna/distributed/data_parallel.h"

#include <algorithm>
#include <functional>
#include <unordered_map>

#include "lacuna/distributed/detail/generators.h"
#include "lacuna/distributed/detail/turn.h"
#include "lacuna/engine/detail/hook_list.h"
#include "lacuna/engine/detail/node.h"
#include "lacuna/engine/hooks.h"
#include "lacuna/engine/modes.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/row_gradient.h"
#include "lacuna/ops/detail/widen.h"
#include "lacuna/ops/in_place.h"
#include "lacuna/tensor/detail/override.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna::detail {

namespace {

constexpr int kDense = 1, kSparse = 2;

/// One of those, or 0 for no gradient.
int form_of(const Tensor& gradient) {
  if (!gradient.defined()) return 0;
  return RowGradient::of(gradient) != nullptr ? kSparse : kDense;
}

Tensor mean_over(const std::shared_ptr<Communicator>& ranks, const Tensor& x) {
  return Turn(ranks, "all_reduce", text("for the mean of a table's gradient, ", outline(x)))
      .reduce(x, distributed::ReduceOp::mean);
}

/// Outside a capture, which cannot wait, zeros are left out. Or each walk that adds to them would multiply their
/// number.
TableRows rows_to_send(const Tensor& parameter) {
  const TensorOptions whole(DType::i64, parameter.device());
  const Tensor gradient = parameter.grad();
  if (!gradient.defined()) return {empty({0}, whole), empty({0, parameter.size(1)}, parameter.options())};
  if (!is_capturing()) return nonzero_rows(gradient);
  const auto [indices, values] = RowGradient::of(gradient)->rows();
  return {indices.defined() ? indices : arange(values.size(0), whole), values};
}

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

/// Averages gradients over the ranks, in flat buckets that leave in a fixed order as a walk fills them.
class GradientBuckets {
 public:
  /// Collective. The buckets follow the order in which rank 0's walk from `loss` will complete the gradients.
  GradientBuckets(std::shared_ptr<Communicator> ranks, const TensorMap& parameters, std::size_t of_parameters,
                  const Tensor& loss, const distributed::DataParallelOptions& options)
      : fingerprint(of_parameters),
        ranks_(std::move(ranks)),
        bucket_bytes_(options.bucket_bytes),
        overlaps_(options.overlap) {
    const std::vector<int64_t> times = ranks_->host().gathered(completion_times(parameters, loss));
    std::multimap<int64_t, Tensor> in_order;
    for (const auto& [name, parameter] : parameters) in_order.emplace(times[in_order.size()], parameter);
    for (const auto& [time, parameter] : in_order) members_.push_back({parameter});
    lay_out();
  }
  GradientBuckets(const GradientBuckets&) = delete;
  GradientBuckets& operator=(const GradientBuckets&) = delete;
  ~GradientBuckets() {
    for (Member& member : members_) member.hook.remove();
  }

  /// Collective. Calls `walk`, and then replaces each grad() by its mean.
  void average(const std::function<void()>& walk) {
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
      lay_out();
      throw;
    }
    lay_out();
  }

  const std::size_t fingerprint;

 private:
  struct Member {
    Tensor parameter;
    std::size_t bucket = 0;
    int64_t offset = 0;
    bool travels_alone = false;  ///< It has had a sparse gradient, and since then no place in a bucket.
    HookHandle hook = {};
    bool has_arrived = false;
  };
  struct Bucket {
    TensorOptions options;
    int64_t size = 0;
    std::size_t members = 0, arrived = 0;
    Tensor own = {}, total = {};  // Only during a walk.
  };
  struct Arrival {
    Tensor operator()(const Tensor& gradient) const {
      if (owner->is_listening_) owner->arrive(*member, gradient);
      return {};
    }

    GradientBuckets* owner;
    Member* member;
  };

  /// Empties the buckets, and gives each member its place.
  void lay_out() {
    sent_ = 0;
    buckets_.clear();
    for (Member& member : members_) {
      member.has_arrived = false;
      if (member.travels_alone) continue;
      const Tensor& parameter = member.parameter;
      const TensorOptions wide(compute_dtype(parameter.dtype()), parameter.device());
      const auto has_room = [&](const Bucket& bucket) {
        return bucket.options.dtype == wide.dtype && bucket.options.device == wide.device &&
               (bucket.size + parameter.numel()) * element_size(wide.dtype) <= bucket_bytes_;
      };
      if (buckets_.empty() || !has_room(buckets_.back())) buckets_.push_back({wide});
      member.bucket = buckets_.size() - 1, member.offset = buckets_.back().size;
      buckets_.back().size += parameter.numel();
      ++buckets_.back().members;
    }
  }

  /// The program's own hooks may change the gradient, so they go first. A CapturedStep wants hooks to stay otherwise.
  void listen_last(Member& member) {
    const auto hooks = hooks_of(*impl(member.parameter).slot);
    const Arrival* last = hooks.empty() ? nullptr : hooks.back()->target<Arrival>();
    if (last != nullptr && last->owner == this) return;
    member.hook.remove();
    member.hook = register_hook(member.parameter, Hook(Arrival{this, &member}));
  }

  /// The part of a bucket's tensor that is this member's.
  static Tensor place_of(const Member& member, const Tensor& flat) {
    return reshaped(narrowed(flat, 0, member.offset, member.parameter.numel()), member.parameter.shape());
  }

  /// Puts the member's grad() plus `fresh` in its bucket, and sends the buckets whose turn has come.
  void arrive(Member& member, const Tensor& fresh) {
    require(!std::exchange(member.has_arrived, true),
            "a gradient rule has walked to a parameter by itself, so DataParallel needs its option overlap = false");
    if (member.travels_alone) return;
    Bucket& bucket = buckets_[member.bucket];
    if (!bucket.own.defined()) bucket.own = empty({bucket.size}, bucket.options);
    const Tensor place = place_of(member, bucket.own), stored = member.parameter.grad();
    if (form_of(fresh) != kDense && form_of(stored) != kDense) {
      fill(place, 0);
    } else if (fresh.defined() && stored.defined()) {
      add_into(place, packed(fresh, bucket.options), packed(stored, bucket.options));
    } else {
      copy(place, fresh.defined() ? fresh : stored);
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

  void finish_sums() {
    for (std::size_t i = 0; i < sent_; ++i)
      ranks_->carry(buckets_[i].options.device, 0, [](Transport& transport) { transport.finish_sums(); });
  }

  /// Collective. The mean of a gradient that no rank has as a dense one.
  /// The ranks agree on a place for each row, and then add up as they do for a bucket, so that all get the same bits.
  Tensor mean_of_rows(const Tensor& parameter) const {
    const auto [own_indices, own_values] = rows_to_send(parameter);
    const Turn turn(ranks_, "all_gather", "of the rows of a sparse gradient");
    const Shares shares = ranks_->host().gathered(Shares{own_indices.numel()});
    const distributed::Range own = range_of(shares, ranks_->rank);
    TableRows all{turn.gather(own_indices, 0, shares),
                  pad(widened(own_values), {0, 0, own.begin, total_of(shares) - own.end})};
    if (total_of(shares) > 0) all = merged(all, parameter.size(0));
    return RowGradient::make(parameter.shape(),
                             {all.indices, packed(mean_over(ranks_, all.values), parameter.dtype())});
  }

  void store_means() {
    std::vector<int> forms;
    forms.reserve(members_.size());
    for (const Member& member : members_) forms.push_back(form_of(member.parameter.grad()));
    ranks_->agree("the end of DataParallel::backward");
    const std::vector<int> on_all_ranks = ranks_->host().gathered(forms);
    for (std::size_t i = 0; i < on_all_ranks.size(); ++i) forms[i % members_.size()] |= on_all_ranks[i];

    finish_sums();
    for (Bucket& bucket : buckets_) {
      bucket.own = {};
      bucket.total *= 1.0 / ranks_->size;
    }
    for (std::size_t i = 0; i < members_.size(); ++i) {
      Member& member = members_[i];
      const Tensor& parameter = member.parameter;
      if ((forms[i] & kSparse) != 0) member.travels_alone = true;
      if (forms[i] == 0) continue;
      if (forms[i] == kSparse) {
        parameter.set_grad(mean_of_rows(parameter));
      } else if (member.travels_alone) {
        parameter.set_grad(mean_over(ranks_, parameter.grad().defined() ? parameter.grad() : zeros_like(parameter)));
      } else {
        parameter.set_grad(packed(place_of(member, buckets_[member.bucket].total), parameter.dtype()));
      }
    }
  }

  std::shared_ptr<Communicator> ranks_;
  std::vector<Member> members_;
  std::vector<Bucket> buckets_;
  std::size_t sent_ = 0;
  int64_t bucket_bytes_;
  bool overlaps_, is_listening_ = false;
};

}  // namespace lacuna::detail

namespace lacuna::distributed {

using namespace detail;

DataParallel::DataParallel(nn::Module& model, const World& world, DataParallelOptions options, SourceLocation location)
    : model_(model), ranks_(world.impl()), options_(options) {
  const OpScope scope("DataParallel", location);
  require(options.bucket_bytes > 0, "bucket_bytes must be positive, not ", options.bucket_bytes);
  const TensorMap state = model.state_dict();
  // All are compared before any is changed.
  for (const auto& [name, x] : state) ranks_->agree(text("DataParallel, with ", name, " ", outline(x)));
  ranks_->agree(text("DataParallel, with ", state.size(), " tensors in all, bucket_bytes ", options.bucket_bytes,
                     " and overlap ", options.overlap ? "on" : "off"));

  const NoGrad no_grad;
  for (const auto& [name, x] : state) {
    const Tensor first = Turn(ranks_, "broadcast", name).broadcast(x, 0);
    if (std::ranges::none_of(ranks_->restored_buffers, std::bind_front(&Tensor::is_same, &x))) copy_(x, first);
  }
  separate_seeds(*ranks_);
  ++ranks_->data_parallel_models;
}

DataParallel::~DataParallel() { --ranks_->data_parallel_models; }

void DataParallel::backward(const TensorArg& loss, const BackwardOptions& options) {
  const OpScope scope("DataParallel::backward", loss);
  require_defined(loss, "the loss");
  const TensorMap parameters = model_.learnable_parameters();
  std::string outlines;
  for (const auto& [name, parameter] : parameters) outlines += name + outline(parameter);
  const std::size_t fingerprint = std::hash<std::string>()(outlines);
  ranks_->agree(
      text("DataParallel::backward for ", parameters.size(), " learnable parameters with fingerprint ", fingerprint));
  require_separate_seeds(*ranks_);

  // Freezing or converting a parameter calls for other buckets.
  if (buckets_ == nullptr || buckets_->fingerprint != fingerprint)
    buckets_ = std::make_unique<GradientBuckets>(ranks_, parameters, fingerprint, loss, options_);
  buckets_->average([&] { lacuna::backward(loss, options); });
}

}  // namespace lacuna::distributed
