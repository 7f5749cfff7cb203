#pragma once

// After an #error a compiler goes on, and adds hundreds of its own. A missing file stops it at once.
#if __cplusplus < 202002L
#include "Lacuna needs C++20, so compile with -std=c++20 or later"
#endif

// The package's files for CMake and pkg-config take the version from here.
#define LACUNA_VERSION_MAJOR 0
#define LACUNA_VERSION_MINOR 3
#define LACUNA_VERSION_PATCH 0
