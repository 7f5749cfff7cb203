#!/usr/bin/env bash
# Runs the example as a user does, on a tiny random model. `tests/llama.py tiny` made it, and found what transformers gives.
set -euo pipefail
source tests/support/example.sh

value() { sed -n "s/^$1=//p" "$2"; }
tune() { "$program" --data "$data/text.txt" --batch 2 --learning-rate 0.03 --sample 0 "$@"; }
prompt='In 1969, the first person to walk on the Moon'
# The ids of the tokens that it writes.
sample_of() {
  "$program" --prompt "$prompt" --sample 12 --logits found "$@" >sample.log
  local range
  range=$(grep -ao '"sample":[^}]*' found | sed 's/.*"data_offsets":.\([0-9,]*\).*/\1/')
  od -An -v -td8 -j $((8 + $(od -An -tu8 -N8 found) + ${range%,*})) -N $((${range#*,} - ${range%,*})) found | xargs
}

greedy='69 123 80 69 123 27 112 38 69 27 123 27'
[[ $(sample_of --model "$data" --temperature 0) == "$greedy" ]] || fail "the greedy tokens are not those of transformers"
grep -q "^$prompt." sample.log || fail "the text does not go on from the prompt"
[[ $(sample_of --model "$data" --temperature 2) != "$greedy" ]] || fail "the temperature does nothing"

tune --model "$data" --steps 30 --out tuned >first.log
grep -qx '841 tokens' first.log || fail "the text has another number of tokens"
[[ $(value val_loss_before first.log) == 5.9051 ]] || fail "the loss is not that of transformers: $(cat first.log)"
awk -v loss="$(value val_loss first.log)" 'BEGIN { exit !(loss > 0 && loss < 5.5) }' || fail "training did not help"
differ_by() { awk -v a="$1" -v b="$2" "BEGIN { d = a > b ? a - b : b - a; exit !(a > 0 && b > 0 && d $3) }"; }
tune --model tuned --steps 1 >second.log
differ_by "$(value val_loss_before second.log)" "$(value val_loss first.log)" '< 0.001' || fail "the exported model is another"
tune --model "$data" --steps 1 --dtype bf16 >half.log
differ_by "$(value val_loss_before half.log)" 5.9051 '< 0.05' || fail "bf16 gives another loss"
tune --model "$data" --steps 1 --pattern anchored --window 4 >sparse.log
differ_by "$(value val_loss_before sparse.log)" 5.9051 '> 0.001' || fail "the pattern does nothing"

changed() { rm -rf changed && cp -rL "$data" changed && chmod -R u+w changed && sed -i "$2" "changed/$1"; }
changed generation_config.json 's/"eos_token_id": 0/"eos_token_id": [0, 80]/'
[[ $(sample_of --model changed --temperature 0) == '69 123 80' ]] || fail "it does not stop at the end of the text"
refuses "above the model's 256 positions" --model "$data" --prompt "$prompt" --sample 250
changed config.json 's/"llama3"/"yarn"/'
refuses 'yarn are not supported' --model changed
changed config.json 's/"tie_word_embeddings": false/"tie_word_embeddings": true/'
refuses 'two different weights' --model changed
changed config.json 's/"num_hidden_layers": 2/"num_hidden_layers": 3/'
refuses 'no value for model.layers.2' --model changed
changed tokenizer.json 's/"normalizer":null/"normalizer":{"type":"Prepend"}/'
refuses 'SentencePiece' --model changed
