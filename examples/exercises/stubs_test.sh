#!/usr/bin/env bash
# Checks that the exercises, as they are handed out, earn no mark, and that the planted bugs are traced to their lines.
set -uo pipefail
cd examples/exercises || exit
fail() { echo "$1" >&2 && exit 1; }

score=$(./score.sh ./yours) && fail "The stubs have full marks."
grep -qE '^Score: 0 of [1-9]' <<<"$score" || fail "$score"

said=$(./yours --gtest_filter='Bugs3.*')
while IFS='|' read -r message code; do
  place=examples/exercises/3_bugs.cc:$(grep -nF "$code" 3_bugs.cc | cut -d : -f 1)
  grep -qE "$message at $place\b" <<<"$said" || fail "$said"$'\n'"That lacks: $message at $place"
done <<'END'
relu|head(relu(
mul|0.1 * sigmoid
a detach\(\)|detach(parts
begins in reshape|Tensor join_heads
begins in [a-z]+|pad(
rule of my_swish|record("my_swish"
END
