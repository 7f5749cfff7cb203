#!/usr/bin/env bash
# Runs the example as a user does.
set -euo pipefail
source tests/support/example.sh

run() { "$program" --batch 1 --device cpu "$@"; }
ending() { sed -n '/^--- sample/,$p' "$1"; }
between() { awk -F = -v low="$1" -v high="$2" 'END { exit !($1 == "bits_per_byte" && $2 > low && $2 < high) }' "$3"; }

# Each line has 50 bytes, of which only four random digits cannot be guessed: 13.3 bits, or 0.266 for a byte.
RANDOM=1
for _ in $(seq 600); do printf 'Ünïcödé 猫は眠る 🙂  stays\twhole: %04d.\n' $((RANDOM % 10000)); done >text.txt
run --data text.txt --steps 40 --prompt '猫は' --out whole >whole.log
between 0.26 0.5 whole.log || fail "it ended with $(tail -n 1 whole.log)"
grep -q ' left' whole.log || fail "it does not show the time left"
grep -q '^猫は' whole.log || fail "the sample does not begin with the prompt"
grep -q $'^Ünïcödé 猫は眠る 🙂  stays\twhole: [0-9]' whole.log || fail "the sample is $(ending whole.log)"
[[ $(cut -d , -f 1 whole/loss.csv | xargs) == 'step 10 20 30 40' ]] || fail "the curve is $(cat whole/loss.csv)"

"$program" --batch 1 --device cpu --data text.txt --steps 40 --out killed >killed.log &
until [[ -e killed/checkpoint.safetensors ]] || ! kill -0 $!; do sleep 0.01; done
kill -KILL $!
grep -q '</svg>' killed/loss.svg || fail "there is no curve during the run"
cp killed/checkpoint.safetensors before
(
  trap '' XFSZ
  ulimit -f 100
  refuses 'cannot write' --data text.txt --out killed --resume --device cpu
)
cmp before killed/checkpoint.safetensors || fail "a full disk damaged the checkpoint"
run --data text.txt --prompt '猫は' --out killed --resume >resumed.log
grep -q 'Resuming after step [123]0' resumed.log || fail "it did not resume"
cmp whole/model.safetensors killed/model.safetensors || fail "the kill changed the model"
diff <(ending whole.log) <(ending resumed.log) || fail "the kill changed the sample"
diff <(cut -d , -f 1,3,4 whole/loss.csv) <(cut -d , -f 1,3,4 killed/loss.csv) || fail "the kill changed the curve"

{ printf '\xff\xfe' && sed 's/$/\r/' text.txt | iconv -f UTF-8 -t UTF-16LE; } >windows.txt
run --data windows.txt --steps 1 --recipe gpt2 --out killed --against whole >again.log
cmp whole/training.npy killed/training.npy || fail "UTF-16 with CRLF gave other tokens"
cmp whole/model.safetensors killed/earlier.1/model.safetensors || fail "a new run destroyed the model"
[[ $(grep -oE '(gpt2|modern), held out' killed/loss.svg | sort -u | wc -l) == 2 ]] || fail "--against drew one curve"

mkdir -p books/more books/.hidden
head -n 100 text.txt >books/a.txt
tail -n 100 text.txt | gzip >books/more/b.txt.gz
printf 'caf\xe9 au lait' | tee latin1.txt >books/.hidden/c.txt
: >books/empty.txt
run --data books --steps 1 --out books/run --resume | grep 'on 2 files' || fail "it read the wrong files"
run --data books --out books/run --resume | grep 'Resuming after step 1' || fail "it took its own files for text"

echo 'too short' >short.txt
iconv -f UTF-8 -t UTF-16LE <<<'no mark' >unmarked.txt
cp latin1.txt books/more
refuses 'another --steps, 40' --data text.txt --out whole --resume --steps 30
refuses 'another --seed, 0' --data text.txt --out whole --resume --seed 1
refuses 'another --data' --data books/a.txt --out whole --resume
refuses 'missing.txt does not exist' --data missing.txt --out whole
refuses 'empty.txt is empty' --data books/empty.txt --out whole
refuses 'short.txt is too short' --data short.txt --out whole
refuses 'not UTF-8: see byte 3' --data latin1.txt --out whole
refuses 'without a byte-order mark' --data unmarked.txt --out whole
refuses 'more/latin1.txt' --data books --out books/run
[[ ! -e whole/earlier.1 ]] || fail "a refused run moved the earlier one"
refuses 'diverged' --data text.txt --batch 1 --steps 4 --learning-rate 1e38
refuses 'cannot write' --data text.txt --out text.txt/run
