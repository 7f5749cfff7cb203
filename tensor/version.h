#pragma once

// The package's files for CMake and pkg-config take the version from here.
#define LACUNA_VERSION_MAJOR 0
#define LACUNA_VERSION_MINOR 3
#define LACUNA_VERSION_PATCH 0
