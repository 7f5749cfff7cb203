#!/usr/bin/env bash
# Runs each lesson, and checks that its page shows what it prints and quotes its code as it is, and that its
# pictures are what it draws. To renew one, run the program in its folder.
set -euo pipefail
lessons=$PWD/examples/lessons
cd "$TEST_TMPDIR"

blocks() { sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/{/^\`\`\`/d;p}" "$2" | grep .; }

count=0
for page in "$lessons"/[0-9]*.md; do
  "${page%.md}" | grep . | diff -u <(blocks text "$page") - || { echo "$page shows something else" && exit 1; }
  if blocks cpp "$page" | sed 's/^ *//' | grep -vxFf <(sed 's/^ *//' "${page%.md}.cc"); then
    echo "$page quotes these lines, which its program lacks"
    exit 1
  fi
  count=$((count + 1))
done
((count == 13))
for picture in "$lessons"/*.svg; do cmp "$picture" "${picture##*/}"; done
