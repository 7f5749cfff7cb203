// KVCache, and how modules tell which of its contents still hold.

#include <algorithm>
#include <exception>
#include <tuple>
#include <vector>

#include "lacuna/engine/modes.h"
#include "lacuna/nn/detail/cache_update.h"
#include "lacuna/tensor/detail/capture.h"
#include "lacuna/tensor/detail/portable.h"
#include "lacuna/tensor/detail/raw.h"
#include "lacuna/tensor/detail/tensor_impl.h"
#include "lacuna/tensor/detail/trial.h"

namespace lacuna {

using namespace detail;
using std::int64_t;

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
  int64_t spared_since(std::uint64_t version, const Tensor& view) const {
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
    std::uint64_t version;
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
  std::uint64_t version_ = 0;
  View view_;
};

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

CacheUpdate::CacheUpdate(nn::KVCache* cache) : cache_(cache), exceptions_(std::uncaught_exceptions()) {
  if (cache == nullptr) return;
  before_.store_ = cache->store_, before_.size_ = cache->size_, before_.sources_ = cache->sources_;
}

// Summaries that the call overwrote were out of date, which the old sources still show.
CacheUpdate::~CacheUpdate() {
  if (cache_ != nullptr && std::uncaught_exceptions() > exceptions_) *cache_ = std::move(before_);
}

Tensor CacheUpdate::tokens(const Tensor& fresh, Tensors weights) const {
  if (cache_ == nullptr) return fresh;
  require(cache_->size() == 0 || cache_->sources_ == nullptr || cache_->sources_->has_weights(weights),
          "the cache was filled by another layer, or the weights have changed since; clear() it first");
  const Tensor all = cache_->append(fresh);
  if (cache_->sources_ == nullptr) cache_->sources_ = std::make_shared<CacheSources>(CacheSources{stamps_of(weights)});
  return all;
}

Tensor CacheUpdate::summaries(Tensors inputs, Tensors weights, Spans spans,
                              const std::function<Tensor(int64_t)>& summarise) const {
  if (cache_ == nullptr) return summarise(0);
  const CacheSources* old = cache_->sources_.get();
  int64_t kept = cache_->size();
  require(kept == 0 || (old != nullptr && !old->inputs.empty()),
          "the cache holds tokens, not summaries; give this module a cache of its own");
  // A replay may meet other tokens, so a captured call summarises all of them.
  if (kept > 0 && (old->spans != spans || !old->has_weights(weights) || current_capture() != nullptr)) kept = 0;
  for (std::size_t i = 0; kept > 0 && i < inputs.size(); ++i)
    kept = std::min(kept, spans.count_in(old->inputs.at(i).same_tokens(std::data(inputs)[i])));
  cache_->truncate(kept);
  const Tensor all = cache_->append(summarise(kept));
  cache_->sources_ = std::make_shared<CacheSources>(CacheSources{stamps_of(weights), stamps_of(inputs), spans});
  return all;
}

}  // namespace detail

namespace nn {

KVCache::~KVCache() { Trial::forget(&store_), Trial::forget(&size_), Trial::forget(&sources_); }

void KVCache::before_change() { Trial::keep(store_), Trial::keep(size_), Trial::keep(sources_); }

void KVCache::clear() {
  before_change();
  store_ = {};
}

Tensor KVCache::append(const Tensor& fresh) {
  const OpScope scope("KVCache::append");
  require(fresh.defined() && fresh.dim() >= 2, "the new tokens must be [..., tokens, width]");
  require(!is_grad_enabled(), "a KVCache keeps no gradients, so use it inside a NoGrad scope");
  const int64_t kept = size(), total = kept + fresh.size(-2);
  Shape shape = fresh.shape();
  if (kept > 0) {
    require_alike(store_, "the cache", fresh, "the input");
    shape[-2] = store_.size(-2);
    require(shape == store_.shape(), "the cache was filled by a batch or a layer of another shape; clear() it first");
  }
  before_change();
  if (kept == 0 || total > store_.size(-2) || Trial::guards(store_)) {  // A check works on a copy.
    shape[-2] = 2 * total;
    const Tensor larger = Overwrites::new_store(shape, fresh.options());
    if (kept > 0) copy(narrowed(larger, -2, 0, kept), narrowed(store_, -2, 0, kept));
    store_ = larger;
    size_ = kept;
  }
  if (kept == 0) sources_ = nullptr;
  Overwrites::of(store_)->note(store_, kept, total);
  // After truncate(), the new tokens may be a view of those that they overwrite.
  copy(narrowed(store_, -2, kept, fresh.size(-2)), impl(fresh).storage == impl(store_).storage ? cloned(fresh) : fresh);
  size_ = total;
  return narrowed(store_, -2, 0, total);
}

void KVCache::truncate(int64_t size) {
  const OpScope scope("KVCache::truncate");
  require(size >= 0 && size <= this->size(), "the cache holds ", this->size(), " tokens, so it cannot keep ", size);
  before_change();
  size_ = size;
}

}  // namespace nn
}  // namespace lacuna
