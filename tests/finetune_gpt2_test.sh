#!/usr/bin/env bash
# Runs the example as a user does, on a tiny random model. `tests/gpt2.py tiny` made it, and found its loss with transformers.
set -euo pipefail
source tests/support/example.sh

value() { sed -n "s/^$1=//p" "$2"; }
tune() { "$program" --data "$data/text.txt" --batch 2 --learning-rate 0.03 "$@"; }

tune --model "$data" --steps 30 --prompt 'Привет' --out tuned >first.log
grep -qx '799 tokens' first.log || fail "the text has another number of tokens"
[[ $(value val_loss_before first.log) == 5.9014 ]] || fail "the loss is not that of transformers: $(cat first.log)"
awk -v loss="$(value val_loss first.log)" 'BEGIN { exit !(loss > 0 && loss < 5) }' || fail "training did not help"
grep -q '^Привет' first.log || fail "the sample does not begin with the prompt"
iconv -f UTF-8 -t UTF-8 first.log >/dev/null || fail "the output is not UTF-8"

tune --model tuned --steps 1 >second.log
[[ $(value val_loss_before second.log) == "$(value val_loss first.log)" ]] || fail "the exported model is another"
for pattern in window anchored strided; do
  tune --model "$data" --steps 1 --pattern "$pattern" --window 4 --sample 200 >"$pattern.log"
done
(($(cat first.log window.log anchored.log strided.log | value val_loss_before - | sort -u | wc -l) == 4)) || fail "two patterns are one"

printf 'caf\xe9' >latin1.txt
echo 'too short' >short.txt
refuses 'is not a folder' --model distilbert/distilgpt2
refuses 'not UTF-8: see byte 3' --model tuned --data latin1.txt
refuses 'too short' --model tuned --data short.txt
refuses 'would overwrite the original' --model tuned --out tuned/.
refuses "above the model's 128 positions" --model tuned --context 129
cp -rL "$data" broken
chmod -R u+w broken
sed -i 's/"n_layer": 2/"n_layer": 1/' broken/config.json
refuses "which config.json's model lacks" --model broken
mv broken/model.safetensors broken/pytorch_model.bin
refuses 'pickle' --model broken
echo '{' >broken/vocab.json
refuses 'vocab.json' --model broken
sed -i 's/"gpt2"/"llama"/' broken/config.json
refuses 'model_type must be' --model broken
