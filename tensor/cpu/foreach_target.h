#pragma once

// Compiles the file named by HWY_TARGET_INCLUDE once for each instruction set; the best is picked at run time.
// Each further set costs compile time, so there are three on x86 and one on Arm.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_NEON_WITHOUT_AES | HWY_EMU128 | HWY_SCALAR))
#define HWY_SKIP_NON_BEST_BASELINE

#include <hwy/foreach_target.h>

// A function pointer that calls the best version of a function that HWY_EXPORT has listed.
#define LACUNA_BEST_TARGET(function) \
  []<class... Arguments>(Arguments... arguments) { return HWY_DYNAMIC_DISPATCH(function)(arguments...); }
