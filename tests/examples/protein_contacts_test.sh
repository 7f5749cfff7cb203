#!/usr/bin/env bash
# Runs the example as a user does.
set -euo pipefail
source tests/support/example.sh

"$program" --steps 60 --out results >log
grep -q 'generated family, not real data' log || fail "the generated family is not labelled"
precision=$(tail -n 1 log | sed -n 's/^precision=//p')
awk -v precision="$precision" 'BEGIN { exit !(precision > 0.8) }' || fail "the precision is $precision"
grep -qx 'covariance=1.000' log || fail "covariance misses the planted pairs"
grep -qx 'inverse_covariance=1.000' log || fail "inverse covariance misses the planted pairs"
# Residue i is planted to touch 37 - i or 61 - i.
awk -F , 'NR == 2 { exit !($1 < $2 && ($1 + $2 == 37 || $1 + $2 == 61)) }' results/predicted_contacts.csv || fail "the best pair is wrong"
[[ $(head -c 4 results/contacts.png | tail -c 3) == PNG ]] || fail "there is no picture"

mkdir family
refuses 'msa.fasta does not exist' --data family
printf '>a\nACDEFGHIKLMNP\n>b\nACDEF\n' >family/msa.fasta
refuses 'sequence 2 is not as long' --data family
printf '>a\r\nACDEFG\r\nHIKLMNP\r\n>b\r\nACDEFGaaHIKLM-X\r\n' >family/msa.fasta
"$program" --data family --steps 1 >log
[[ $(wc -l <predicted_contacts.csv) == 29 && $(<log) != *precision* ]] || fail "without the answers: $(cat log)"
cp -r results earlier
"$program" --data family --steps 1 --out results >log
for name in predicted_contacts.csv contacts.png; do
  cmp "earlier/$name" "results/${name/./.1.}" || fail "a second run destroyed $name"
done

# 12 x 12 bytes, with this value at (11, 0) and that at (0, 11).
contacts() {
  { printf '\x93NUMPY\x01\0\x50\0%-79s\n' "{'descr': '|i1', 'fortran_order': False, 'shape': (12, 12)}" &&
    head -c 11 /dev/zero && printf '%b' "$2" && head -c 120 /dev/zero && printf '%b' "$1" && head -c 11 /dev/zero; } >family/contacts.npy
}
result_for() {
  printf '%b' "$1" >family/msa.fasta
  "$program" --data family --steps 1 --device cpu | grep -v ^Kept
}
contacts '\1' '\1'
clean=$(result_for '>a\nACDEFGHIKLMN\n>b\nAC-EFGHIKWMN\n')
[[ $clean == *'2 sequences of 12 residues'* && $clean != "$(result_for '>a\nACDEFGHIKLMN\n>b\nYYYYYYYYYYYY\n')" ]] || fail "$clean"
for text in \
  '#A3M# Family\n>ss_dssp\nCCHHHHHHHHCC\n>ss_pred PSIPRED\nCCHHHHHHHHCC\n>ss_conf\n987654321098\n>a_consensus\nACxEFGHIKxMN\n>a\nACDEFGHIKLMN\n>b\nAC-EFGaaHIKWMN\n\0' \
  '>a\nACDEFG..HIKLMN\n>b\nAC-EFGaaHIKWMN\n' '>a\nACDEFG--HIKLMN\n>b\nAC-EFGAAHIKWMN\n' \
  '>a\nacdefghiklmn\n>b\nac-efghikwmn\n' '>a\nACDEFGHIKLMN\n>b\nAC.EFGHIKWMN\n' '>a\rACDEFG\rHIKLMN\r>b\rAC-EFGHIKWMN\r'; do
  [[ $(result_for "$text") == "$clean" ]] || fail "$text is read as another alignment"
done
contacts '\7' '\7'
refuses 'turn distances into contacts' --data family
contacts '\0' '\1'
refuses 'only above its diagonal' --data family
