#!/usr/bin/env bash
# Runs the example as a user does, on a tiny random model. `tests/examples/gpt2.py tiny` made it, and found its loss with transformers.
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

copy() { rm -rf "$1" && cp -rL "$data" "$1" && chmod -R u+w "$1"; }

# Two shards, the second with the tied weight under its other name, and a configuration that asks for bf16.
copy sharded
size=$(od -An -tu8 -N8 sharded/model.safetensors) && tied=$((320 * 8 * 4))
header=$(head -c $((8 + size)) sharded/model.safetensors | tail -c +9 | sed 's/,"transformer.wte.weight[^}]*}//')
{ head -c 8 sharded/model.safetensors && printf '%-*s' $((size)) "$header" && tail -c +$((9 + size)) sharded/model.safetensors | head -c "-$tied"; } >sharded/first
{ printf '\x60\0\0\0\0\0\0\0%-96s' '{"lm_head.weight":{"dtype":"F32","shape":[320,8],"data_offsets":[0,10240]}}' && tail -c "$tied" sharded/model.safetensors; } >sharded/second
rm sharded/model.safetensors
echo '{"weight_map": {"transformer.wpe.weight": "first", "lm_head.weight": "second"}}' >sharded/model.safetensors.index.json
sed -i 's/float32/bfloat16/' sharded/config.json
sed -i 's/$/ \r\n /' sharded/merges.txt # As an editor may leave it.
cp tuned/model.safetensors earlier
echo '{}' >tuned/tokenizer.json
tune --model sharded --steps 1 --out tuned >sharded.log
[[ $(value val_loss_before sharded.log) == 5.9014 ]] || fail "the shards hold another model"
grep -q '"dtype": "float32"' tuned/config.json || fail "the exported dtype is not that of the weights"
cmp earlier tuned/model.1.safetensors || fail "exporting destroyed the earlier model"
[[ ! -e tuned/tokenizer.json && -e tuned/tokenizer.1.json ]] || fail "another model's tokenizer was left in place"

cp tuned/model.safetensors earlier
refuses 'diverged' --model "$data" --data "$data/text.txt" --batch 1 --steps 3 --learning-rate 1e38 --out tuned
copy damaged
printf '\xff\xff\xff\xff' | dd of=damaged/model.safetensors bs=1 seek=$((8 + size)) conv=notrunc status=none
refuses 'holds a NaN' --model damaged --out tuned
cmp earlier tuned/model.safetensors || fail "a model that is not finite replaced the earlier one"
for field in '"is_causal": false' '"sliding_window": 4' '"num_attention_heads": 4'; do
  sed "s/\"use_cache\"/$field, &/" "$data/config.json" >damaged/config.json
  refuses "$(cut -d '"' -f 2 <<<"$field")" --model damaged
done

# The ids are those of transformers. The last merge makes way for an added token.
prompt=$'Hi<|endoftext|>caf <pad>x \xc2\xa0<m>\n y'
ids_with() {
  copy changed
  sed -i 's/,"[^"]*":319//' changed/vocab.json && sed -i '$d' changed/merges.txt
  echo "$2" >"changed/$1"
  "$program" --model changed --prompt "$prompt" --sample 0 --logits found >/dev/null
  local count found
  count=$(grep -ao '"I64","shape":.[0-9]*' found | grep -o '[0-9]*$')
  found=$(od -An -v -td8 -j $((8 + $(od -An -tu8 -N8 found))) -N $((8 * count)) found | xargs)
  [[ $found == "$3" ]] || fail "with $2 in $1, the ids are $found"
}
ids_with added_tokens.json '{"<pad>": 319}' '40 73 0 299 221 319 88 221 127 255 28 77 30 199 221 89'
ids_with tokenizer_config.json '{"add_prefix_space": true}' '221 40 73 0 221 299 221 28 80 65 68 30 88 221 127 255 28 77 30 199 221 89'
ids_with tokenizer_config.json '{"add_bos_token": true}' '0 40 73 0 299 221 28 80 65 68 30 88 221 127 255 28 77 30 199 221 89'
ids_with tokenizer_config.json '{"added_tokens_decoder": {"319": {"content": "<m>", "lstrip": true, "rstrip": true}}}' \
  '40 73 0 299 221 28 80 65 68 30 88 319 89'
ids_with special_tokens_map.json '{"sep_token": {"content": "y", "lstrip": true}}' \
  '40 73 0 299 221 28 80 65 68 30 88 221 127 255 28 77 30 89'
echo '{"pad_token": "<pad>"}' >changed/special_tokens_map.json
refuses 'gives <pad> no id' --model changed --prompt "$prompt"
{ printf '{"model_type":' && printf '%200000s' '' | tr ' ' '[' && printf '%200000s}' '' | tr ' ' ']'; } >changed/config.json
refuses 'nested too deeply' --model changed

printf 'caf\xe9' >latin1.txt
echo 'too short' >short.txt
refuses 'is not a folder' --model distilbert/distilgpt2
refuses 'not UTF-8: see byte 3' --model tuned --data latin1.txt
refuses 'too short' --model tuned --data short.txt
refuses 'would overwrite the original' --model tuned --out tuned/.
refuses "above the model's 128 positions" --model tuned --context 129
copy broken
sed -i 's/"n_layer": 2/"n_layer": 1/' broken/config.json
refuses "which config.json's model lacks" --model broken
mv broken/model.safetensors broken/pytorch_model.bin
refuses 'pickle' --model broken
echo '{' >broken/vocab.json
refuses 'vocab.json' --model broken
sed -i 's/"gpt2"/"llama"/' broken/config.json
refuses 'model_type must be' --model broken
