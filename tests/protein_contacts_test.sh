#!/usr/bin/env bash
# Runs the example as a user does.
set -euo pipefail
source tests/support/example.sh

"$program" --steps 200 --out results >log
grep -q 'generated family, not real data' log || fail "the generated family is not labelled"
precision=$(tail -n 1 log | sed -n 's/^precision=//p')
awk -v precision="$precision" 'BEGIN { exit !(precision > 0.8) }' || fail "the precision is $precision"
[[ $(head -c 4 results/contacts.png | tail -c 3) == PNG ]] || fail "there is no picture"

mkdir family
refuses 'cannot read' --data family
printf '>a\nACDEFGHIKLMNP\n>b\nACDEF\n' >family/msa.fasta
refuses 'sequence 2 is not as long' --data family
printf '>a\r\nACDEFG\r\nHIKLMNP\r\n>b\r\nACDEFGaaHIKLM-X\r\n' >family/msa.fasta
refuses 'contacts.npy' --data family
