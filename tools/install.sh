#!/usr/bin/env bash
# Usage: ./bazelw run //:install -- DIR
# Writes a package that can be moved: headers, the library and those it loads, and files for CMake and pkg-config.
set -euo pipefail

if [[ $# != 1 || $1 == -* ]]; then
  echo "Usage: ./bazelw run //:install -- DIR" >&2
  exit 2
fi
prefix=$(cd "$BUILD_WORKING_DIRECTORY" && realpath -m -- "$1")

for header in lacuna.h {engine,inspect,io,nn,ops,sparse,tensor}/*.h; do
  install -D -m 644 "$header" "$prefix/include/lacuna/$header"
done
install -D -m 755 liblacuna.so "$prefix/lib/liblacuna.so"
install -d "$prefix/lib/lacuna"
tools/copy_libraries.sh "$prefix/lib/lacuna"
install -D -m 644 tools/package/LacunaConfig.cmake "$prefix/lib/cmake/Lacuna/LacunaConfig.cmake"
install -D -m 644 tools/package/lacuna.pc "$prefix/lib/pkgconfig/lacuna.pc"
install -D -m 644 -t "$prefix/share/doc/lacuna" LICENSE tools/package/THIRD_PARTY.md
echo "Installed Lacuna in $prefix"
