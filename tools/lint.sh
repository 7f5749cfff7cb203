#!/usr/bin/env bash
# Usage: tools/lint.sh format|check|tidy [FILE...]
#   format  rewrites every source in the project's style
#   check   runs the formatters without writing, then shellcheck, ruff and mypy
#   tidy    runs clang-tidy on the files given, or on every C++ file
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
PATH=$(tools/environment.sh lint)/bin:$PATH

sources() { git ls-files --cached --others --exclude-standard -- "$@" | while read -r file; do [[ ! -e $file ]] || echo "$file"; done; }
cpp_files() { sources '*.h' '*.cc' '*.cuh' '*.cu'; }
bazel_files() { sources '*BUILD' '*.bzl' WORKSPACE; }

tidy() {
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  ln -s "$PWD" "$work/lacuna" # Headers are included as lacuna/<folder>/<file>.h.
  local flags=(-std=c++20 -fopenmp -Wno-deprecated-declarations -DHWY_COMPILE_ONLY_STATIC -DHWY_HEADER_ONLY -DCLI11_COMPILE -I. -I "$work" --gcc-toolchain=/usr
    "--target=$(gcc -dumpmachine)" -isystem "$(tools/environment.sh build)/include" -isystem "${CUDA_HOME:-/usr/local/cuda}/include"
    -idirafter "$(tools/environment.sh mpi)/include" -idirafter "$(tools/environment.sh sentencepiece)/include")

  # Most of the time would go on parsing the standard library and GoogleTest for each file, and on the analyser's
  # longest paths. So those headers are parsed once, and it explores a twentieth of its usual number of steps.
  { sources '*.h' '*.cc' | xargs grep -hE '^#include <[a-z_]+>' | sort -u && echo '#include <gmock/gmock.h>'; } >"$work/common.h"
  clang++-22 "${flags[@]}" -fpch-instantiate-templates -x c++-header "$work/common.h" -o "$work/common.pch"
  flags+=(-include-pch "$work/common.pch" -Xclang -analyzer-config -Xclang max-nodes=11250)

  if (($# > 0)); then printf '%s\n' "$@"; else sources '*.cc'; fi |
    xargs -P "$(nproc)" -I {} clang-tidy --quiet {} -- "${flags[@]}" 2>&1 | { grep -v ' generated\.$' || true; }
}

case ${1:-} in
format)
  cpp_files | xargs clang-format -i
  bazel_files | xargs buildifier
  ruff format --quiet --no-cache
  ;;
check)
  cpp_files | xargs clang-format --dry-run --Werror
  bazel_files | xargs buildifier -mode=check
  sources '*.sh' bazelw .ci/run .ci/thorough | xargs shellcheck -x
  ruff format --check --no-cache
  ruff check --no-cache
  sources '*.py' ':!tests' | xargs mypy --cache-dir=/dev/null
  ;;
tidy) tidy "${@:2}" ;;
*)
  sed -n '2,5s/^# //p' "$0" >&2
  exit 2
  ;;
esac
