#pragma once

// Compiles the file named by HWY_TARGET_INCLUDE once for each instruction set; the best is picked at run time.
// Each further set costs compile time, so there are three on x86 and one on Arm.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_NEON_WITHOUT_AES | HWY_EMU128 | HWY_SCALAR))
#define HWY_SKIP_NON_BEST_BASELINE

#include <hwy/foreach_target.h>

#include "lacuna/tensor/detail/instruction_set.h"

// The best version of a function for this processor, and a constant function pointer that calls that.
#define LACUNA_BEST(function) \
  best_version(&HWY_STATIC_DISPATCH(function), HWY_CHOOSE_AVX2(function), HWY_CHOOSE_AVX3(function))
#define LACUNA_BEST_TARGET(function) \
  []<class... Arguments>(Arguments... arguments) { return LACUNA_BEST(function)(arguments...); }
