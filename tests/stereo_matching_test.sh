#!/usr/bin/env bash
# Runs the example as a user does.
set -euo pipefail
source tests/support/example.sh

"$program" --steps 150 --out results >log
grep -q 'Generated scenes, not real data' log || fail "the generated scenes are not labelled"
share() { sed -n "s/^$1_within_3px=\([0-9.]*\).*/\1/p" log; }
awk -v before="$(share untrained)" -v after="$(share quadtree)" -v dense="$(share dense)" \
  'BEGIN { exit !(before > 0 && after > before + 0.05 && dense > before) }' || fail "training did not help: $(cat log)"

mkdir -p scenes/one
refuses 'left.png' --data scenes
for name in left right disparity; do cp results/predicted_disparity.png "scenes/one/$name.png"; done
refuses 'at least two folders' --data scenes
cp -r scenes/one scenes/two
refuses 'no scene named three' --data scenes --test three
"$program" --data scenes --steps 1 | grep 'testing on two' || fail "pictures that it wrote cannot be read"
