// KVCache, and how modules tell which of its contents still hold.

#include "lacuna/nn/kv_cache.h"

#include <algorithm>
#include <exception>
#include <tuple>
#include <vector>

#include "lacuna/engine/modes.h"
#include "lacuna/nn/detail/cache_update.h"
#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/copies.h"
#include "lacuna/sparse/attention/decoding.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tensor_impl.h"
#include "lacuna/tensor/detail/trial.h"
#include "lacuna/tensor/repeats.h"

namespace lacuna {

using namespace detail;

namespace {

/// Which tokens of a cache's store have been overwritten. It is the deleter of the store's memory, so that every view
/// of that leads to it.
class Overwrites {
 public:
  static Tensor new_store(const Shape& shape, TensorOptions options) {
    const Tensor store = empty(shape, options);
    std::shared_ptr<Storage>& storage = impl(store).storage;
    storage = {storage.get(), Overwrites(storage, shape)};
    return store;
  }
  /// Null if x is no view of a store.
  static Overwrites* of(const Tensor& x) { return std::get_deleter<Overwrites>(impl(x).storage); }

  void operator()(Storage* /*storage*/) { storage_.reset(); }

  /// Comes before the tokens from `begin` up to `end` are written.
  void note(const Tensor& store, int64_t begin, int64_t end) {
    if (begin < written_ && begin < end) {
      const int64_t spared = is_complete() ? begin : 0;
      note_write(store);
      while (!log_.empty() && log_.back().spared >= spared) log_.pop_back();
      log_.push_back({storage_->version, spared});
    }
    written_ = std::max(written_, end);
  }

  /// How many of the first tokens of a view are as they were at an earlier version.
  int64_t spared_since(uint64_t version, const Tensor& view) const {
    if (!is_complete() || view.numel() == 0) return 0;
    // Places count elements from the start of their [capacity, width].
    const TensorImpl& self = impl(view);
    int64_t end_of_first = self.offset % matrix_;
    for (int dim = 0; dim < view.dim(); ++dim) {
      if (dim != view.dim() - 2) end_of_first += (self.shape[dim] - 1) * (self.strides[dim] % matrix_);
    }
    const int64_t limit = std::ranges::upper_bound(log_, version, {}, &Entry::version)->spared * width_;
    return ceil_div(std::max<int64_t>(limit - end_of_first, 0), std::max<int64_t>(self.strides[-2] % matrix_, 1));
  }

 private:
  struct Entry {
    uint64_t version;
    int64_t spared;
  };

  Overwrites(std::shared_ptr<Storage> storage, const Shape& shape)
      : storage_(std::move(storage)), width_(shape[-1]), matrix_(shape[-2] * width_) {}

  /// A write in place through a view is not logged, and may have changed any token.
  bool is_complete() const { return storage_->version == (log_.empty() ? 0 : log_.back().version); }

  std::shared_ptr<Storage> storage_;
  int64_t width_, matrix_, written_ = 0;
  std::vector<Entry> log_;  // Both members increase.
};

/// Which memory a tensor [..., tokens, width] saw, and when. It keeps nothing alive.
class Stamp {
 public:
  explicit Stamp(const Tensor& x) {
    if (x.defined()) storage_ = impl(x).storage, version_ = impl(x).storage->version, view_ = view_of(x);
  }

  bool is_current(const Tensor& x) const {
    return x.defined() ? sees_as(x) && impl(x).storage->version == version_ : view_ == View();
  }

  /// How many of the first tokens of x are known to be those that were stamped, if there were so many.
  int64_t same_tokens(const Tensor& x) const {
    if (is_current(x)) return x.size(-2);
    const Overwrites* overwrites = sees_as(x) ? Overwrites::of(x) : nullptr;
    return overwrites == nullptr ? 0 : std::min(x.size(-2), overwrites->spared_since(version_, x));
  }

 private:
  using View = std::tuple<int64_t, Shape, Shape>;

  /// The offset, the sizes but for the number of tokens, and the strides that matter.
  static View view_of(const Tensor& x) {
    Shape shape = x.shape(), strides = impl(x).strides;
    for (int dim = 0; dim < x.dim(); ++dim) strides[dim] = shape[dim] > 1 ? strides[dim] : 0;
    if (x.dim() >= 2) shape[-2] = 0;
    return {impl(x).offset, shape, strides};
  }
  bool sees_as(const Tensor& x) const { return storage_.lock() == impl(x).storage && view_ == view_of(x); }

  std::weak_ptr<Storage> storage_;
  uint64_t version_ = 0;
  View view_;
};

constexpr const char* kOtherWeights =
    "the cache was filled by another layer, or the weights have changed since; clear() it first";

std::vector<Stamp> stamps_of(CacheUpdate::Tensors tensors) { return {tensors.begin(), tensors.end()}; }

}  // namespace

namespace detail {

struct CacheSources {
  bool has_weights(CacheUpdate::Tensors now) const { return std::ranges::equal(weights, now, &Stamp::is_current); }

  std::vector<Stamp> weights;
  // Of summaries alone.
  std::vector<Stamp> inputs = {};
  Spans spans = {};
};

struct CacheState : std::enable_shared_from_this<CacheState> {
  CacheState() = default;
  CacheState(const CacheState&) = delete;
  CacheState& operator=(const CacheState&) = delete;
  ~CacheState() { Trial::forget(&store), Trial::forget(&size), Trial::forget(&sources); }

  bool is_fixed() const { return capacity > 0; }
  bool came_from(CacheUpdate::Tensors weights) const {
    return size == 0 || sources == nullptr || sources->has_weights(weights);
  }
  void note_sources(CacheUpdate::Tensors weights) {
    if (sources == nullptr) sources = std::make_shared<CacheSources>(CacheSources{stamps_of(weights)});
  }

  void before_change() {
    Trial::keep(store), Trial::keep(size), Trial::keep(sources);
    if (is_fixed()) Trial::writes(counters), note_write(counters);
  }

  void resize(int64_t tokens) {
    if (is_fixed()) require_no_capture("a change to a KVCache of fixed capacity, other than by attend(),");
    before_change();
    if (is_fixed() && tokens != size) fill(narrowed(counters, 0, 0, 1), static_cast<double>(tokens));
    size = tokens;
    if (size == 0) sources = nullptr;
  }

  /// Checks the shape [..., tokens, width] of new tokens, and makes the store suit them.
  void make_room(Shape shape, TensorOptions options) {
    require(!is_grad_enabled(), "a KVCache keeps no gradients, so use it inside a NoGrad scope");
    const int64_t total = size + shape[-2];
    if (is_fixed()) {
      require(options.device == counters.device(), "the cache is on ", counters.device(), ", but the input is on ",
              options.device);
      require(total <= capacity, "the cache holds ", size, " tokens and has a capacity of ", capacity, ", so ",
              shape[-2], " more do not fit");
    }
    if (store.defined()) shape[-2] = store.size(-2);
    const bool is_alike = store.defined() && store.dtype() == options.dtype && store.device() == options.device;
    if (size > 0) {
      require(is_alike, "the cache is ", store.dtype(), " on ", store.device(), ", but the input is ", options.dtype,
              " on ", options.device);
      require(shape == store.shape(), "the cache was filled by a batch or a layer of another shape; clear() it first");
    }
    before_change();
    // A fixed store stays where a graph can find it. A check works on a copy.
    const bool stays = is_fixed() ? is_alike && shape == store.shape() : size > 0 && total <= store.size(-2);
    if (stays && !Trial::guards(store)) return;
    if (is_fixed()) require_no_capture("the first use of a KVCache of fixed capacity");
    shape[-2] = is_fixed() ? capacity : 2 * total;
    const Tensor larger = Overwrites::new_store(shape, options);
    if (size > 0) copy(narrowed(larger, -2, 0, size), narrowed(store, -2, 0, size));
    store = larger;
  }

  /// Has each replay refuse to run past the capacity, and count the tokens that its kernels append.
  void append_in_replays(int64_t tokens) {
    const auto count = std::make_shared<int64_t>(0);
    before_replays(
        &size,
        [weak = weak_from_this(), count] {
          const auto self = weak.lock();
          return self == nullptr || self->size + *count <= self->capacity;
        },
        "a KVCache is full: the step would run past its capacity");
    if (count.use_count() > 1) appended_by_capture = count;  // This is the capture's first.
    require(size + (*appended_by_capture.lock() += tokens) <= capacity, "the step would run past the cache's capacity");
    before_replays(
        &store,
        [weak = weak_from_this(), storage = impl(store).storage.get()] {
          const auto self = weak.lock();
          return self != nullptr && impl(self->store).storage.get() == storage;
        },
        "a KVCache has been replaced, or filled by a batch of another shape; make a new CapturedStep");
    after_replays(&size, [weak = weak_from_this(), tokens] { weak.lock()->size += tokens; });
  }

  Tensor store;  ///< [..., capacity, width]
  int64_t size = 0;
  std::shared_ptr<const CacheSources> sources;  ///< What a module computed the contents from.
  // Of a fixed cache alone.
  int64_t capacity = 0;
  Tensor counters;  ///< From decoding_counters().
  std::weak_ptr<int64_t> appended_by_capture;
};

CacheUpdate::CacheUpdate(nn::KVCache* cache) : cache_(cache), exceptions_(std::uncaught_exceptions()) {
  if (cache == nullptr) return;
  store_ = cache->state_->store, size_ = cache->state_->size, sources_ = cache->state_->sources;
}

// Summaries that the call overwrote were out of date, which the old sources still show.
CacheUpdate::~CacheUpdate() {
  if (cache_ == nullptr || std::uncaught_exceptions() <= exceptions_) return;
  CacheState& state = *cache_->state_;
  if (state.size != size_) state.resize(size_);
  state.store = store_, state.sources = sources_;
}

Tensor CacheUpdate::tokens(const Tensor& fresh, Tensors weights) const {
  if (cache_ == nullptr) return fresh;
  require(cache_->state_->came_from(weights), kOtherWeights);
  const Tensor all = cache_->append(fresh);
  cache_->state_->note_sources(weights);
  return all;
}

Tensor CacheUpdate::attend(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionStructure& structure,
                           const AttentionOptions& options, Tensors weights) const {
  CacheState& state = *cache_->state_;
  require(state.came_from(weights), kOtherWeights);
  const Tensor out = cache_->attend(q, k, v, structure, options);
  if (is_capturing()) {
    const std::weak_ptr<CacheState> weak = cache_->state_;
    before_replays(
        &state.sources, [weak, weights] { return weak.expired() || weak.lock()->came_from(weights); }, kOtherWeights);
    after_replays(&state.sources, [weak, weights] { weak.lock()->note_sources(weights); });
  } else {
    state.note_sources(weights);
  }
  return out;
}

Tensor CacheUpdate::summaries(Tensors inputs, Tensors weights, Spans spans,
                              const std::function<Tensor(int64_t)>& summarise) const {
  if (cache_ == nullptr) return summarise(0);
  const CacheSources* old = cache_->state_->sources.get();
  int64_t kept = cache_->size();
  require(kept == 0 || (old != nullptr && !old->inputs.empty()),
          "the cache holds tokens, not summaries; give this module a cache of its own");
  // A replay may meet other tokens, so a captured call summarises all of them.
  if (kept > 0 && (old->spans != spans || !old->has_weights(weights) || is_capturing())) kept = 0;
  for (std::size_t i = 0; kept > 0 && i < inputs.size(); ++i)
    kept = std::min(kept, spans.count_in(old->inputs.at(i).same_tokens(inputs[i])));
  cache_->truncate(kept);
  const Tensor all = cache_->append(summarise(kept));
  cache_->state_->sources = std::make_shared<CacheSources>(CacheSources{stamps_of(weights), stamps_of(inputs), spans});
  return all;
}

}  // namespace detail

namespace nn {

KVCache::KVCache() : state_(std::make_shared<CacheState>()) {}

KVCache::KVCache(int64_t capacity, Device device) : KVCache() {
  const OpScope scope("KVCache");
  require(capacity > 0 && capacity <= INT32_MAX, "the capacity must be from 1 to 2^31 - 1, not ", capacity);
  require_no_capture("making a KVCache of fixed capacity");
  state_->capacity = capacity;
  state_->counters = decoding_counters(device);
}

KVCache::KVCache(KVCache&& other) noexcept : KVCache() { state_.swap(other.state_); }

KVCache& KVCache::operator=(KVCache&& other) noexcept {
  state_ = KVCache(std::move(other)).state_;
  return *this;
}

KVCache::~KVCache() = default;

int64_t KVCache::size() const {
  if (state_->is_fixed()) require_no_capture("the size() of a KVCache of fixed capacity");
  return state_->size;
}

int64_t KVCache::capacity() const { return state_->capacity; }

void KVCache::clear() {
  state_->resize(0);
  if (!state_->is_fixed()) state_->store = {};
}

Tensor KVCache::append(const Tensor& fresh) {
  const OpScope scope("KVCache::append");
  require(fresh.defined() && fresh.dim() >= 2, "the new tokens must be [..., tokens, width]");
  const int64_t kept = size(), total = kept + fresh.size(-2);
  state_->make_room(fresh.shape(), fresh.options());
  const Tensor& store = state_->store;
  Overwrites::of(store)->note(store, kept, total);
  // After truncate(), the new tokens may be a view of those that they overwrite.
  copy(narrowed(store, -2, kept, fresh.size(-2)), impl(fresh).storage == impl(store).storage ? cloned(fresh) : fresh);
  state_->resize(total);
  return narrowed(store, -2, 0, total);
}

void KVCache::truncate(int64_t size) {
  const OpScope scope("KVCache::truncate");
  require(size >= 0 && size <= this->size(), "the cache holds ", this->size(), " tokens, so it cannot keep ", size);
  state_->resize(size);
}

Tensor KVCache::positions(int64_t count) const {
  const OpScope scope("KVCache::positions");
  require(state_->is_fixed(), "this needs a cache of fixed capacity");
  require(count >= 0, "count must not be negative, but is ", count);
  return arange(count, state_->counters.options()) + narrowed(state_->counters, 0, 0, 1);
}

Tensor KVCache::attend(const TensorArg& q, const Tensor& k, const Tensor& v, const AttentionStructure& structure,
                       const AttentionOptions& options) {
  const OpScope scope("KVCache::attend", q);
  CacheState& state = *state_;
  require(state.is_fixed(), "this needs a cache of fixed capacity");
  require(structure.pattern() != nullptr, "a cache of fixed capacity needs the pattern of the whole text");
  const Pattern& pattern = *structure.pattern();
  check_decoding({q, k, v, options}, state.capacity, pattern, options);
  const CacheUpdate undone_if_attention_throws(this);
  // A token's key and value lie side by side, each padded as the kernels need it.
  const auto padded = [](const Tensor& x) { return round_up(std::max<int64_t>(x.size(-1), 1), 8); };
  const auto keys_in = [&](const Tensor& all, int64_t width) { return narrowed(all, -1, 0, width); };
  const auto values_in = [&](const Tensor& all, int64_t width) { return narrowed(all, -1, padded(k), width); };
  const int64_t begin = state.size, end = begin + q.size(-2);

  // Many queries are better served by the tile kernels, which need to know where they stand.
  constexpr int64_t kFewTokens = 16;
  const bool has_function = options.score || options.product;
  require(!has_function || !is_capturing(), "in a CapturedStep, a cache takes no score or product function");
  if (q.device().is_cpu() || q.numel() == 0 || has_function || (!is_capturing() && q.size(-2) > kFewTokens)) {
    const auto widen = [&](const Tensor& x) {
      return padded(x) == x.size(-1) ? x : pad(x, {0, padded(x) - x.size(-1)});
    };
    const Tensor all = append(cat({widen(k), widen(v)}, -1));
    AttentionOptions so_far = options;
    so_far.query_offset = begin;
    for (Tensor* table : {&so_far.mask, &so_far.bias}) {
      if (table->defined() && table->dim() > 0 && table->size(-1) > end) *table = narrowed(*table, -1, 0, end);
    }
    return attention(q, keys_in(all, k.size(-1)), values_in(all, v.size(-1)),
                     slice(slice(pattern, -2, begin, end), -1, 0, end), so_far);
  }

  state.make_room(concatenated(leading(k.shape(), 1), padded(k) + padded(v)), k.options());
  if (is_capturing()) state.append_in_replays(q.size(-2));
  note_write(state.store);
  const Tensor out = attend_and_append({q, k, v, options}, keys_in(state.store, padded(k)),
                                       values_in(state.store, padded(v)), state.counters, pattern, options);
  if (!is_capturing()) state.size = end;
  return out;
}

}  // namespace nn
}  // namespace lacuna
