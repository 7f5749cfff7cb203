#!/usr/bin/env bash
# Usage: absent_kernels.sh SOURCE...
# Writes an empty `cuda` instance of each family of kernels that the sources declare, for a build without CUDA.
# No Device can name a GPU there, so nothing calls one.
awk '
  FNR == 1 { header = FILENAME; sub(/^external\/[^\/]*\//, "", header) }
  /^namespace lacuna/ { space = $2 }
  /^  static const [A-Za-z]+Kernels (cpu, )?cuda[,;]/ {
    printf "#include \"lacuna/%s\"\nconst %s::%s %s::%s::cuda{};\n", header, space, $3, space, $3
  }' "$@"
