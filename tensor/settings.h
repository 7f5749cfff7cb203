#pragma once

#include "lacuna/tensor/device.h"
#include "lacuna/tensor/dtype.h"

// Settings that hold for the whole process.

namespace lacuna {

/// The threads of each CPU kernel. The default is OMP_NUM_THREADS, or one for each core.
void set_num_threads(int count);
int num_threads();

/// Makes GPU results bit-identical from run to run, by avoiding atomic additions. CPU results always are.
void set_deterministic(bool on);
bool is_deterministic();

/// Lets float32 matrix products on the GPU round their inputs to 10 bits of mantissa. Off by default.
void set_allow_tf32(bool on);
bool allow_tf32();

/// The dtype for the activations of a float32 model: bf16 on a GPU, and on a CPU that multiplies it faster; else f32.
DType fastest_dtype(Device device);

}  // namespace lacuna
