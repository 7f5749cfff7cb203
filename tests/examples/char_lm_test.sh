#!/usr/bin/env bash
# Runs the example as a user does.
set -euo pipefail
source tests/support/example.sh

for _ in $(seq 120); do echo 'Ünïcödé 猫は眠る 🙂 stays whole.'; done >text.txt
mkdir user
BUILD_WORKING_DIRECTORY=$PWD/user "$program" --data ../text.txt --steps 40 --window 8 --prompt '猫は' --out run >first.log
loss=$(tail -n 1 first.log | sed -n 's/^val_loss=//p')
awk -v loss="$loss" 'BEGIN { exit !(loss > 0 && loss < 1.5) }' || fail "the loss is $loss, and guessing gives 3.1"
grep -q 'tokens/s' first.log || fail "there is no progress bar"
grep -q '^猫は' first.log || fail "the sample does not begin with the prompt"
iconv -f UTF-8 -t UTF-8 first.log >/dev/null || fail "the output is not UTF-8"
[[ -s user/run/model.safetensors && $(wc -l <user/run/loss.csv) == 5 ]] || fail "--out wrote the wrong files"

last_line() { "$program" --data text.txt --steps 2 --device cpu "$@" | tail -n 1; }
first=$(last_line --seed 1 --prompt "$(head -n 5 text.txt)")
[[ $first == val_loss=* && $first == "$(last_line --seed 1)" ]] || fail "one seed gave two results"
[[ $first != "$(last_line --seed 2)" ]] || fail "two seeds gave one result"

run() { "$program" --data text.txt --device cpu "$@"; }
run --steps 20 --out whole >whole.log
for pause in 10 13; do
  run --steps 20 --out "split$pause" --pause-at "$pause" | grep "Saved step $pause" || fail "it did not pause"
  run --out "split$pause" --resume >resumed.log
  for file in checkpoint.safetensors model.safetensors loss.csv; do
    cmp "whole/$file" "split$pause/$file" || fail "resuming after step $pause changed $file"
  done
  diff <(sed -n '/^--- sample/,$p' whole.log) <(sed -n '/^--- sample/,$p' resumed.log) || fail "resuming changed the sample"
done

run --steps 1 --out split10 >again.log
for file in checkpoint.safetensors model.safetensors loss.csv; do
  cmp "whole/$file" "split10/${file/./.1.}" || fail "a new run destroyed $file"
done
for step in 1 2; do run --steps 20 --pause-at "$step" >paused.log; done
run --resume char_lm_checkpoint.1.safetensors --pause-at 2 | grep 'Resuming after step 1' || fail "a second pause destroyed the first"

"$program" --data text.txt --steps 1000000 >interrupted.log &
until (($(sed -n 's/^SigCgt:\s*/0x/p' "/proc/$!/status") & 2)) && grep -q parameters interrupted.log; do sleep 0.1; done
sleep 0.3
kill -INT $!
wait $!
step=$(sed -n 's/^Saved step \([0-9]*\) in .*char_lm_checkpoint.safetensors.*/\1/p' interrupted.log)
run --resume --pause-at $((step + 1)) | grep "Resuming after step $step" || fail "Ctrl-C lost the run"
refuses 'another --steps, 20' --data text.txt --resume whole --steps 30
refuses 'another --data' --resume whole/checkpoint.safetensors
refuses 'not a checkpoint' --data text.txt --resume whole/model.safetensors
refuses 'checkpoint.safetensors' --data text.txt --out nowhere --resume

: >empty.txt
echo 'too short' >short.txt
printf 'caf\xe9 au lait' >latin1.txt
refuses 'missing.txt does not exist' --data missing.txt
refuses 'empty.txt is empty' --data empty.txt
refuses 'short.txt is too short' --data short.txt
refuses 'not UTF-8: see byte 3' --data latin1.txt
refuses 'is a folder' --data user
refuses 'the text never uses' --data text.txt --prompt Q
refuses 'cannot write' --data text.txt --out text.txt/run
refuses '--steps' --steps 0
refuses '--preset' --preset huge
refuses 'tpu' --device tpu
"$program" --help | grep -- --window || fail "--help lacks a flag"
