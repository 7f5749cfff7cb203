#!/usr/bin/env bash
# Installs Lacuna, moves the package, and builds the README's program against it with CMake and with pkg-config.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
PATH=$PATH:$(tools/environment.sh lint)/bin
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

./bazelw run "$@" //:install -- "$work/first place"
mv "$work/first place" "$work/moved"
# shellcheck disable=SC2016
sed -n '/^```cpp$/,/^```$/{/^```/d;p}' README.md >"$work/main.cc"
cp tests/package/CMakeLists.txt "$work"
cd "$work"

cmake -S . -B build -G Ninja -DCMAKE_PREFIX_PATH="$work/moved" >/dev/null
cmake --build build >/dev/null
read -ra flags <<<"$(PKG_CONFIG_PATH=moved/lib/pkgconfig pkg-config --cflags --libs lacuna)"
c++ -Wall -Wextra -Werror main.cc "${flags[@]}" -o with_pkg_config

for program in build/with_cmake ./with_pkg_config; do
  "$program" >output
  grep -q 'attention' output
  if ldd "$program" | grep -E 'lib(openblas|hwy|omp|gomp|gfortran|quadmath)' | grep -v moved/lib/; then
    echo "$program loads these from outside the package" >&2
    exit 1
  fi
done
