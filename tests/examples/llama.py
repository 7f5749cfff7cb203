#!/usr/bin/env python3
"""Checks the llama example against transformers, which this script needs, with PyTorch.

Usage: tests/examples/llama.py compare PROGRAM MODEL_FOLDER TEXT
       tests/examples/llama.py tiny FOLDER    writes the model of llama_test.sh, and prints what that expects
"""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from gpt2 import MIXED, random_text
from safetensors.torch import load_file
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

PROMPT = "In 1969, the first person to walk on the Moon"


def greedy(model, tokens, count):
    return model.generate(torch.tensor([tokens]), max_new_tokens=count, do_sample=False)[0, len(tokens) :].tolist()


def compare(program, folder, text):
    # AutoTokenizer may pass over the way that this file splits digits, although the model learned with it.
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json")
    assert AutoTokenizer.from_pretrained(folder)(PROMPT).input_ids == tokenizer(PROMPT).input_ids
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)

        def expect_same(prompt, count, *flags, source=folder):
            command = [program, "--model", folder, "--prompt", prompt, "--logits", work / "found", "--temperature", "0"]
            log = subprocess.run([*command, "--sample", str(count), *flags], check=True, capture_output=True).stdout
            found, tokens = load_file(work / "found"), tokenizer(prompt).input_ids
            assert tokens == found["tokens"].tolist(), prompt
            model, report = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
            assert not report["missing_keys"] and not report["unexpected_keys"], report
            error = (model(torch.tensor([tokens])).logits[0] - found["logits"]).abs().max().item()
            assert count == 0 or greedy(model, tokens, count) == found["sample"].tolist()
            print(f"{len(tokens)} and {len(found['sample'])} equal tokens; the logits differ by at most {error:.2g}")
            assert error < 1e-3
            return log.decode()

        expect_same(PROMPT, 32)
        generator = random.Random(0)
        for prompt in [MIXED, random_text(generator), random_text(generator)]:
            expect_same(prompt, 0)

        training = ["--data", text, "--steps", "30", "--batch", "2", "--context", "64", "--out", work / "tuned"]
        log = expect_same("ROMEO:\nIs the day so young?", 8, *training, source=work / "tuned")
        values = dict(line.split("=") for line in log.splitlines() if line.startswith("val_loss"))
        print(values)
        assert float(values["val_loss"]) < float(values["val_loss_before"])
        assert log.startswith(f"{len(tokenizer(Path(text).read_bytes().decode()).input_ids)} tokens\n")


def tiny(folder):
    """It has what SmolLM2 lacks: a head of its own, scaled rotary positions, and more steps in its tokenizer."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=True))
    words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\s+"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), words, as_bytes])
    tokenizer.train_from_iterator([MIXED, PROMPT], trainers.BpeTrainer(vocab_size=128, special_tokens=["<s>"]))
    begin = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), begin])
    torch.manual_seed(0)
    rope = {"rope_type": "llama3", "rope_theta": 100, "factor": 8.0, "original_max_position_embeddings": 64}
    config = LlamaConfig(
        **{"vocab_size": 128, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "head_dim": 6},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "eos_token_id": 0},
        rope_parameters={**rope, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    )
    model = LlamaForCausalLM(config).eval()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.7)
    model.save_pretrained(folder)
    tokenizer.save(f"{folder}/tokenizer.json", pretty=False)
    Path(folder, "text.txt").write_bytes((MIXED * 4).encode())
    tokens = tokenizer.encode(MIXED * 4).ids
    held_out = torch.tensor([tokens[-(len(tokens) // 10) :]])
    print(f"{len(tokens)} tokens, val_loss_before={model(held_out, labels=held_out).loss.item():.6f}")
    print("greedy:", *greedy(model, tokenizer.encode(PROMPT).ids, 12))


if __name__ == "__main__":
    {"compare": compare, "tiny": tiny}[sys.argv[1]](*sys.argv[2:])
