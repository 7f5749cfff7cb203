#!/usr/bin/env bash
# Runs the example as a user does, on a tiny random model. `tests/examples/llama.py tiny` made it, and found what transformers gives.
set -euo pipefail
source tests/support/example.sh

value() { sed -n "s/^$1=//p" "$2"; }
tune() { "$program" --data "$data/text.txt" --batch 2 --learning-rate 0.03 --sample 0 "$@"; }
prompt='In 1969, the first person to walk on the Moon'
# The tensor $2 of the file $1, as 8-byte whole numbers.
numbers_in() {
  local range
  range=$(grep -ao "\"$2\":[^}]*" "$1" | sed 's/.*"data_offsets":.\([0-9,]*\).*/\1/')
  od -An -v -td8 -j $((8 + $(od -An -tu8 -N8 "$1") + ${range%,*})) -N $((${range#*,} - ${range%,*})) "$1" | xargs
}
# The ids of the tokens that it writes.
sample_of() { "$program" --prompt "$prompt" --sample 12 --logits found "$@" >sample.log && numbers_in found sample; }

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
tune --model "$data" --steps 1 --dtype bf16 --out half >half.log
differ_by "$(value val_loss_before half.log)" 5.9051 '< 0.05' || fail "bf16 gives another loss"
is_kept() { [[ $(numbers_in half/model.safetensors "$1") == "$(numbers_in "$data/model.safetensors" "$1")" ]]; }
is_kept model.embed_tokens.weight || fail "bf16 rounds the frozen weights"
! is_kept model.layers.0.self_attn.v_proj.weight || fail "bf16 loses the corrections"
cp tuned/model.safetensors earlier
refuses 'diverged' --model "$data" --data "$data/text.txt" --batch 1 --steps 3 --learning-rate 1e38 --out tuned
cmp earlier tuned/model.safetensors || fail "a run that diverged replaced the model"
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

with_field() { changed config.json "s/\"use_cache\"/$1, &/"; }
for field in '"sliding_window": 4' '"is_causal": false' '"layer_types": []' '"quantization_config": {}' '"new_idea": 1'; do
  with_field "$field"
  refuses "$(cut -d '"' -f 2 <<<"$field")" --model changed
done
with_field '"rope_scaling": {"type": "linear", "factor": 2}'
refuses 'linear are not supported' --model changed
changed config.json 's/"factor"/"attention_factor": 2, &/'
refuses 'attention_factor' --model changed
logits_of() { sample_of --model "$1" >/dev/null && numbers_in found logits; }
usual=$(logits_of "$data")
with_field '"sliding_window": null, "rope_scaling": null, "is_causal": true, "_name_or_path": "x", "top_k": 50'
[[ $(logits_of changed) == "$usual" ]] || fail "fields that mean nothing change the logits"
changed config.json 's/\(original_max_position_embeddings": \)64/\116/'
inner=$(logits_of changed)
with_field '"original_max_position_embeddings": 16'
[[ $inner != "$usual" && $(logits_of changed) == "$inner" ]] || fail "the outer original_max_position_embeddings does not count"
changed config.json 's/"attention_dropout": 0.0/"attention_dropout": 0.5/'
[[ $(logits_of changed) == "$usual" ]] || fail "attention's dropout acts outside training"
[[ $(tune --model changed --steps 2) != "$(tune --model "$data" --steps 2)" ]] || fail "attention's dropout does nothing"

# The ids are those that the library tokenizers gives.
ids_with() {
  changed tokenizer.json "$1"
  "$program" --model changed --prompt 'the tent 19 then' --sample 0 --logits found >/dev/null
  [[ $(numbers_in found tokens) == "$2" ]] || fail "after $1, the ids are $(numbers_in found tokens)"
}
plain='34 108 106 104 34 80 9 12 106 25 104'
ids_with 's/"add_prefix_space":false/"add_prefix_space":true/' '0 117 106 104 34 80 80 9 80 12 106 25 104'
echo '{"add_prefix_space": false}' >changed/tokenizer_config.json
refuses 'disagree on add_prefix_space' --model changed
echo '{"split_special_tokens": true}' >changed/tokenizer_config.json
refuses 'split_special_tokens' --model changed
ids_with 's/"Regex":"[^"]*"/"Regex":"[a-z\&\&[^e]]+"/' '0 34 25 23 80 34 23 29 34 80 9 12 80 34 25 23 29'
ids_with 's/"Regex":"[^"]*"/"Regex":"\\\\h"/' '0 34 25 23 106 23 29 34 80 9 12 106 25 23 29'
ids_with 's/"Regex":"[^"]*"/"Regex":"(?=e)"/' '0 34 25 23 106 104 34 80 9 12 106 25 104'
ids_with 's/"ids":\[0\]/"ids":[5,6]/' "5 6 $plain"
ids_with 's/\]\]}}$/],["e","n"]]}}/' '0 34 108 106 104 34 80 9 12 117 29'
# "en" is found first, although "te" begins before it.
ids_with 's/"special":true}/&,{"id":110,"content":"te","normalized":true},{"id":104,"content":"en","normalized":false}/' "0 $plain"
ids_with 's/"normalizer":null/"normalizer":{"type":"Sequence","normalizers":[]}/' "0 $plain"
ids_with 's/"normalizer":null/"normalizer":{"type":"NFC"}/' "0 $plain"
refuses 'NFC at byte 4' --model changed --prompt $'cafe\xcc\x81'

refused_with() { changed tokenizer.json "$1" && refuses "$2" --model changed --prompt 'the Quiz'; }
refused_with 's/"normalizer":null/"normalizer":{"type":"Lowercase"}/' '"Lowercase" is not supported'
refused_with 's/,{"type":"ByteLevel"[^}]*}//' 'SentencePiece'
refused_with 's/"use_regex":false}/&,{"type":"Digits"}/' 'Digits after ByteLevel'
refused_with 's/"Isolated"/"Removed"/' 'behavior = "Removed"'
refused_with 's/"Regex":"/&(/' 'cannot read the tokenizer'
refused_with 's/"TemplateProcessing"/"RobertaProcessing"/' 'RobertaProcessing'
refused_with 's/"ids":\[0\]/"ids":[128]/' 'post_processor'
refused_with 's/"BPE"/"WordPiece"/' 'type must be "BPE"'
refused_with 's/"dropout":null/"dropout":0.1/' 'dropout = 0.1'
refused_with 's/"end_of_word_suffix":null/"end_of_word_suffix":"_"/' 'end_of_word_suffix'
refused_with 's/"unk_token":null/"unk_token":"<s>"/' 'unk_token'
refused_with 's/"fuse_unk"/"new_idea":1,&/' 'new_idea'
refused_with 's/"id":0,"content"/"id":7,"content"/' 'would give it 0'
