#!/usr/bin/env bash
# Runs the example as a user does.
set -euo pipefail
source tests/support/example.sh

"$program" --steps 60 --out results >log
grep -q 'Generated scenes, not real data' log || fail "the generated scenes are not labelled"
share() { sed -n "s/^$1_within_3px=\([0-9.]*\).*/\1/p" log; }
for better in 'quadtree untrained' 'quadtree constant' 'dense constant' 'block_matching constant'; do
  awk -v more="$(share "${better% *}")" -v less="$(share "${better#* }")" 'BEGIN { exit !(less > 0 && more > less + 0.05) }' ||
    fail "${better/ / does not beat }: $(cat log)"
done

mkdir -p scenes/one
refuses 'left.png' --data scenes
for name in left right disparity; do cp results/predicted_disparity.png "scenes/one/$name.png"; done
refuses 'at least two folders' --data scenes
cp -r scenes/one scenes/two
refuses 'no scene named three' --data scenes --test three
cp -r results earlier
"$program" --data scenes --steps 1 --out results | grep 'testing on two' || fail "pictures that it wrote cannot be read"
for name in predicted_disparity.npy predicted_disparity.png; do
  cmp "earlier/$name" "results/${name/./.1.}" || fail "a second run destroyed $name"
done

# These pictures hold the levels 16, 64 and 128: as they are, with a gamma of 1.0, and as half-transparent RGB.
for scene in one two; do cp -f "$data/plain.png" "scenes/$scene/left.png" && cp -f "$data/plain.png" "scenes/$scene/right.png"; done
result_for() {
  for scene in one two; do cp -f "$data/$1.png" "scenes/$scene/disparity.png"; done
  "$program" --data scenes --steps 1 --device cpu 2>warnings | sed '/^Kept/d; s/(.* s)//'
}
plain=$(result_for plain)
grep -q 'scenes/one has no scale.txt' warnings || fail "the scale was guessed in silence"
for scene in one two; do printf '\xef\xbb\xbf4\r\n' >"scenes/$scene/scale.txt"; done
for kind in gamma translucent; do
  [[ $(result_for "$kind") == "$plain" && ! -s warnings ]] || fail "$kind.png holds other disparities"
done
cp predicted_disparity.npy with_answers.npy && rm scenes/two/disparity.png
[[ $("$program" --data scenes --steps 1 --device cpu) != *within* ]] || fail "it scores a scene that has no answers"
cmp predicted_disparity.npy with_answers.npy || fail "the answers change the prediction"
refuses 'to train on' --data scenes --test one
cp "$data/plain.png" scenes/two/disparity.png
echo 2,5 >scenes/two/scale.txt
refuses 'one positive number' --data scenes
cp -f "$data/colour.png" scenes/one/disparity.png
refuses 'is in colour' --data scenes
head -c 60 "$data/plain.png" >cut.png && mv -f cut.png scenes/one/left.png
refuses 'cannot read' --data scenes
