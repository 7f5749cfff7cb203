#!/usr/bin/env bash
# Usage: tests/package/guest.sh PACKAGE
# Checks that the package is small, and changes nothing in a program that has OpenMP, libcurl and a later C++.
set -euo pipefail
package=$(realpath "$1") source=$(realpath "$(dirname "${BASH_SOURCE[0]}")/host.cc")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
fail() { echo "$1" >&2 && exit 1; }

bytes=$(du -sb "$package" | cut -f 1)
echo "The package takes $bytes bytes."
if ! ldd "$package/lib/liblacuna.so" | grep -q cublas; then ((bytes <= 35000000)) || fail "That is too large."; fi

if nm -D --defined-only "$package"/lib/liblacuna.so | awk 'NF == 3 && $2 != "A"' | grep -v lacuna; then
  fail "The package defines these names, which are not its own."
fi

for header in lacuna.h inspect/matchers.h; do
  said=$("${CXX:-c++}" -std=c++17 -fsyntax-only -I"$package/include" -x c++ - <<<"#include <lacuna/$header>" 2>&1) || true
  [[ $(grep -c error: <<<"$said") == 1 && $said == *'Lacuna needs C++20'* ]] || fail "In C++17, $header gives: $said"
done

# Lacuna comes first, which gives its libraries the best chance to stand in for the program's.
read -ra flags < <(PKG_CONFIG_PATH=$package/lib/pkgconfig pkg-config --cflags --libs lacuna)
"${CXX:-c++}" -std=c++23 -fopenmp "$source" "${flags[@]}" -l:libcurl.so.4 -o host
OMP_NUM_THREADS=4 ./host >said
head -n 3 said
grep -qx 'threads 4 4 4' said || fail "The program asked for 4 threads."
(($(awk '/^standard/ { print $2 }' said) > 202002)) || fail "The program asked for C++23."
grep -qE '^/(usr/)?lib.*/libcrypto' said || fail "The system's OpenSSL is not loaded."
if grep '^leaked' said; then fail "The program can see these names."; fi
if grep -F "$package" said | grep -vE '/liblacuna\.so$'; then fail "These have others' names."; fi
if grep '^/' said | grep -vF "$package" | grep -vE '^/(usr/)?lib|/cuda'; then fail "These are not the system's."; fi
