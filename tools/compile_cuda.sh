#!/usr/bin/env bash
# Usage: compile_cuda.sh NVCC HEADERS UNUSED ARGUMENTS...
# Runs nvcc, then lists in UNUSED the HEADERS that it did not read, so that editing those rebuilds nothing.
set -euo pipefail
nvcc=$1 headers=$2 unused=$3
shift 3
"$nvcc" "$@" -MMD -MF "$unused.d"
if grep -q 'tensor/tensor\.h' "$unused.d"; then
  echo "error: a kernel must not include tensor.h: give it a RawArray or a plain struct" >&2
  exit 1
fi
grep -vE 'lacuna_(env|cuda)/' "$headers" | grep -vxFf <(tr -s ' ' '\n' <"$unused.d") >"$unused" || true
echo "$headers" >>"$unused"
rm "$unused.d"
