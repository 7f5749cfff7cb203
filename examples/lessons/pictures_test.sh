#!/usr/bin/env bash
# Checks that each lesson's picture is what its program draws. To renew one, run the program in this folder.
set -euo pipefail
lessons=$PWD/examples/lessons
cd "$TEST_TMPDIR"

for picture in "$lessons"/*.svg; do
  "${picture%.svg}" >/dev/null
  cmp "$picture" "${picture##*/}"
done
