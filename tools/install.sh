#!/usr/bin/env bash
# Usage: ./bazelw run //:install -- DIR
#        ./bazelw run //:install -- --archive FILE.tar.gz
# Writes a package that can be moved: headers, the library, and files for CMake and pkg-config.
set -euo pipefail

version=$(awk '/^#define LACUNA_VERSION_/ { print $3 }' tensor/version.h | paste -sd .)
from_user() { (cd "$BUILD_WORKING_DIRECTORY" && realpath -m -- "$1"); }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
if [[ $# == 2 && $1 == --archive ]]; then
  archive=$(from_user "$2") prefix=$work/lacuna-$version
elif [[ $# == 1 && $1 != -* ]]; then
  archive='' prefix=$(from_user "$1")
else
  sed -n '2,3s/^# //p' "$0" >&2
  exit 2
fi

for header in lacuna.h {engine,inspect,io,nn,observers,ops,sparse,tensor}/*.h; do
  install -D -m 644 "$header" "$prefix/include/lacuna/$header"
done
install -D -m 755 liblacuna.so "$prefix/lib/liblacuna.so"
install -D -m 644 -t "$prefix/lib/cmake/Lacuna" tools/package/LacunaConfig{,Version}.cmake
install -D -m 644 -t "$prefix/lib/pkgconfig" tools/package/lacuna.pc
sed -i "s/@VERSION@/$version/" "$prefix/lib/cmake/Lacuna/LacunaConfigVersion.cmake" "$prefix/lib/pkgconfig/lacuna.pc"
install -D -m 644 -t "$prefix/share/doc/lacuna" LICENSE tools/package/THIRD_PARTY.md

if [[ -n $archive ]]; then
  mkdir -p "$(dirname "$archive")"
  tar -C "$work" -caf "$archive" "lacuna-$version"
  echo "Wrote $archive"
else
  echo "Installed Lacuna in $prefix"
fi
