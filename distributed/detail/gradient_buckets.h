#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "lacuna/distributed/data_parallel.h"
#include "lacuna/distributed/detail/communicator.h"
#include "lacuna/engine/hooks.h"

namespace lacuna::detail {

/// Averages gradients over the ranks, in flat buckets that leave in a fixed order as a walk fills them.
class GradientBuckets {
 public:
  /// Collective. The buckets follow the order in which rank 0's walk from `loss` will complete the gradients.
  GradientBuckets(std::shared_ptr<Communicator> ranks, const TensorMap& parameters, std::size_t of_parameters,
                  const Tensor& loss, const distributed::DataParallelOptions& options);
  GradientBuckets(const GradientBuckets&) = delete;
  GradientBuckets& operator=(const GradientBuckets&) = delete;
  ~GradientBuckets();

  /// Collective. Calls `walk`, and then replaces each grad() by its mean.
  void average(const std::function<void()>& walk);

  const std::size_t fingerprint;

 private:
  struct Member {
    Tensor parameter;
    std::size_t bucket = 0;
    std::int64_t offset = 0;
    bool travels_alone = false;  ///< It has had a sparse gradient, and since then no place in a bucket.
    HookHandle hook = {};
    bool has_arrived = false;
  };
  struct Bucket {
    TensorOptions options;
    std::int64_t size = 0;
    std::size_t members = 0, arrived = 0;
    Tensor own = {}, total = {};  // Only during a walk.
  };
  struct Arrival;

  /// Empties the buckets, and gives each member its place.
  void lay_out();
  void listen_last(Member& member);
  /// The part of a bucket's tensor that is this member's.
  static Tensor place_of(const Member& member, const Tensor& flat);
  /// Puts the member's grad() plus `fresh` in its bucket, and sends the buckets whose turn has come.
  void arrive(Member& member, const Tensor& fresh);
  void finish_sums();
  /// Collective. The mean of a gradient that no rank has as a dense one.
  Tensor mean_of_rows(const Tensor& parameter) const;
  void store_means();

  std::shared_ptr<Communicator> ranks_;
  std::vector<Member> members_;
  std::vector<Bucket> buckets_;
  std::size_t sent_ = 0;
  std::int64_t bucket_bytes_;
  bool overlaps_, is_listening_ = false;
};

}  // namespace lacuna::detail
