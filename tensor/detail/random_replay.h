#pragma once

#include <vector>

#include "lacuna/tensor/detail/random_stream.h"
#include "lacuna/tensor/random.h"

namespace lacuna::detail {

/// Lets a function run again with the same random numbers, from whichever generators it draws. While it lives, this
/// thread's draws repeat those in the log; further ones are fresh, and are added to it.
class RandomReplay {
 public:
  explicit RandomReplay(std::vector<RandomStream>& log);
  RandomReplay(const RandomReplay&) = delete;
  RandomReplay& operator=(const RandomReplay&) = delete;
  ~RandomReplay();

  RandomStream draw(Generator& generator, Device device);
  std::size_t draws() const { return next_; }

 private:
  std::vector<RandomStream>& log_;
  std::size_t next_ = 0;
  RandomReplay* outer_;
};

}  // namespace lacuna::detail
