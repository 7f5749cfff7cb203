#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "lacuna/tensor/detail/gpu.h"
#include "lacuna/tensor/detail/portable.h"

namespace lacuna::detail {

/// The neighbouring elements that one element is a weighted sum of.
struct Taps {
  int first, count;
};

/// A linear map from `in` elements along one axis to `out`, or its adjoint.
struct Resizing {
  enum class Kind { nearest, linear, cubic, mean, repeat };

  Kind kind = Kind::repeat;
  int in = 1, out = 1;
  int factor = 1;  ///< Of the last two kinds, whose taps are boxes with one weight.
  bool aligns_corners = false, is_adjoint = false;

  LACUNA_HOST_DEVICE int from() const { return is_adjoint ? out : in; }
  LACUNA_HOST_DEVICE int to() const { return is_adjoint ? in : out; }

  LACUNA_HOST_DEVICE bool has_boxes() const { return kind >= Kind::mean; }
  LACUNA_HOST_DEVICE bool sums_boxes() const { return (kind == Kind::mean) != is_adjoint; }
  LACUNA_HOST_DEVICE double box_weight() const { return kind == Kind::mean ? 1.0 / factor : 1; }
  LACUNA_HOST_DEVICE Taps box(int at) const {
    return sums_boxes() ? Taps{at * factor, factor} : Taps{at / factor, at / factor < from() ? 1 : 0};
  }

  int most_taps() const {
    if (has_boxes()) return sums_boxes() ? factor : 1;
    if (!is_adjoint) return support();
    const double step = out == 1 ? 1 : position(1) - position(0);
    return static_cast<int>(std::min<double>(out, (support() + 1) / step + 2));
  }

  /// Writes the weights of an element's taps, to() apart. The first and the last are not 0.
  template <class Real>
  LACUNA_HOST_DEVICE Taps taps(int at, Real* weights) const {
    const auto weight = [&](int other) {
      return static_cast<Real>(has_boxes() ? box_weight() : is_adjoint ? entry(other, at) : entry(at, other));
    };
    Taps found = has_boxes() ? box(at) : is_adjoint ? readers_of(at) : read_by(at);
    while (found.count > 0 && weight(found.first) == 0) ++found.first, --found.count;
    while (found.count > 0 && weight(found.first + found.count - 1) == 0) --found.count;
    for (int tap = 0; tap < found.count; ++tap) weights[int64_t{tap} * to()] = weight(found.first + tap);
    return found;
  }

 private:
  LACUNA_HOST_DEVICE int support() const { return kind == Kind::cubic ? 4 : kind == Kind::linear ? 2 : 1; }

  /// Where an output lies among the inputs.
  LACUNA_HOST_DEVICE double position(double output) const {
    if (kind == Kind::nearest) return output * in / out;
    if (!aligns_corners) return (output + 0.5) * in / out - 0.5;
    return out == 1 ? 0 : output * (in - 1) / (out - 1);
  }

  /// Taps beyond an edge read the edge.
  LACUNA_HOST_DEVICE int input_at(int output, int tap) const {
    const double input = std::floor(position(output)) + tap - (kind == Kind::cubic ? 1 : 0);
    return static_cast<int>(std::clamp(input, 0.0, in - 1.0));
  }

  LACUNA_HOST_DEVICE Taps read_by(int output) const {
    return {input_at(output, 0), input_at(output, support() - 1) - input_at(output, 0) + 1};
  }

  LACUNA_HOST_DEVICE Taps readers_of(int input) const {
    const auto outputs_before = [&](int bound, int tap) {
      int low = 0;
      for (int high = out; low < high;) {
        const int middle = low + (high - low) / 2;
        input_at(middle, tap) < bound ? low = middle + 1 : high = middle;
      }
      return low;
    };
    const int first = outputs_before(input, support() - 1);
    return {first, outputs_before(input + 1, 0) - first};
  }

  /// Of the map's matrix. The cubic is Keys's, with a = -0.75.
  LACUNA_HOST_DEVICE double entry(int output, int input) const {
    if (kind == Kind::nearest) return 1;
    const double fraction = position(output) - std::floor(position(output));
    double total = 0;
    for (int tap = 0; tap < support(); ++tap) {
      if (input_at(output, tap) != input) continue;
      const double d = std::abs(fraction - tap + (kind == Kind::cubic ? 1 : 0));
      total += kind == Kind::linear ? 1 - d
               : d <= 1             ? (1.25 * d - 2.25) * d * d + 1
                                    : -0.75 * (d - 1) * (d - 2) * (d - 2);
    }
    return total;
  }
};

/// From [outer, y.from(), x.from(), inner] to [outer, y.to(), x.to(), inner], both contiguous and in a kernel_dtype.
struct Resize {
  int64_t outer, inner;
  Resizing y, x;
  DType dtype;
};

struct ResizeKernels {
  void (*resize)(const Resize& job, const void* from, void* to);

  static const ResizeKernels cpu, cuda;
};

}  // namespace lacuna::detail
