#!/usr/bin/env bash
# Usage: tests/fuzz/run.sh SECONDS [PARSER...]
# Fuzzes each parser for so many seconds under AddressSanitizer and UndefinedBehaviorSanitizer. It starts from the files
# in tests/data/fuzz/PARSER, and writes there any input that fails, which makes it a test.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
seconds=$1
shift
(($# > 0)) || set -- matrix_market edge_list npy npz safetensors
tools=$(tools/environment.sh lint) libraries=$(tools/environment.sh build)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The readers, and what checks their results, are compiled again with coverage, and take the place of the library's own.
./bazelw run --noshow_progress //:install -- "$work/package"
ln -s "$PWD" "$work/lacuna"
sources=(tests/fuzz/fuzzer.cc io/{checkpoint,edge_list,matrix_market,numpy,safetensors,sparse_files,text}.cc io/detail/*.cc
  sparse/pattern/{pattern,block_pattern,runs,pattern_impl,tile_layout}.cc tensor/{memory,shape}.cc tensor/detail/{raw,recycling}.cc)
compiler=("$tools/bin/clang-22" --driver-mode=g++ --gcc-toolchain=/usr "--target=$(gcc -dumpmachine)" "-fsanitize=fuzzer,address,undefined")
mkdir -p "$work"/objects/{tests/fuzz,sparse/pattern,{io,tensor}/detail}
# The environment's headers come last, since its iconv.h is not that of the C library.
printf '%s\n' "${sources[@]}" | xargs -P "$(nproc)" -I {} "${compiler[@]}" -std=c++20 -w "-O$((seconds > 60))" -gline-tables-only \
  -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS -I . -I "$work" -idirafter "$libraries/include" -c {} -o "$work/objects/{}.o"
mapfile -t objects < <(find "$work/objects" -name '*.o')
"${compiler[@]}" "${objects[@]}" -o "$work/fuzzer" -rdynamic -L "$work/package/lib" -llacuna "$libraries/lib/libz.a" \
  -Wl,-rpath,"$work/package/lib:$libraries/lib"

fuzz() {
  mkdir "$work/$1"
  if ! PARSER=$1 "$work/fuzzer" -max_total_time="$seconds" -timeout=20 -max_len=4096 -dict=tests/fuzz/words.dict \
    -artifact_prefix="tests/data/fuzz/$1/" "$work/$1" "tests/data/fuzz/$1" 2>"$work/$1.log"; then
    tail -n 60 "$work/$1.log"
    return 1
  fi
  echo "$1: $(tail -n 1 "$work/$1.log")"
}
export -f fuzz
export work seconds
# shellcheck disable=SC2016
printf '%s\n' "$@" | xargs -P "$(nproc)" -n 1 bash -c 'fuzz "$0"'
