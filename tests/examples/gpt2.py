#!/usr/bin/env python3
"""Checks finetune_gpt2 against transformers, which this script needs, with PyTorch.

Usage: tests/examples/gpt2.py compare PROGRAM MODEL_FOLDER TEXT
       tests/examples/gpt2.py tiny FOLDER    writes the model of finetune_gpt2_test.sh, and prints its loss
"""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

MIXED = (
    "It's 2026; they'LL say \"naïve café\" (x²≤½)!  Привет, мир. 猫は眠る。مرحبا بالعالم नमस्ते दुनिया 안녕 ๑๒๓ ١٢٣ "
    "👩‍👩‍👧🙂\u00a0\u2003\u180e\x1c\x85 e\u0301\t\r\n\n\n   indented<|endoftext|> <|endoftext| ends in blanks  "
)


def random_text(generator):
    """Letters, marks, digits and blanks of many scripts, all long in Unicode."""
    ranges = [(1, 0x37F), (0x400, 0x4FF), (0x621, 0x669), (0x905, 0x96F), (0x2000, 0x2060), (0x3000, 0x3096)]
    ranges += [(0x1F600, 0x1F64F)] + [(0x20, 0x7E)] * 4 + [(0x20, 0x20), (0x27, 0x27), (9, 13)]
    return "a" + "".join(chr(generator.randint(*generator.choice(ranges))) for _ in range(250))


def compare(program, folder, text):
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)

        def run(prompt, *flags):
            command = [program, "--model", folder, "--prompt", prompt, "--logits", work / "found", "--sample", "0"]
            log = subprocess.run([*command, *flags], check=True, capture_output=True).stdout.decode()
            return log, load_file(work / "found")

        def expect_same(source, prompt, found):
            tokens = AutoTokenizer.from_pretrained(source)(prompt, return_tensors="pt").input_ids
            assert tokens[0].tolist() == found["tokens"].tolist(), prompt
            model, report = AutoModelForCausalLM.from_pretrained(source, output_loading_info=True)
            assert not report["missing_keys"], report
            error = (model(tokens).logits[0] - found["logits"]).abs().max().item()
            print(f"{tokens.numel()} equal tokens; the logits differ by at most {error:.2g}")
            assert error < 1e-3

        generator = random.Random(0)
        for prompt in [MIXED, *(random_text(generator) for _ in range(4))]:
            expect_same(folder, prompt, run(prompt, "--context", "1024")[1])

        log, found = run("ROMEO:\nIs the day so young?", "--data", text, "--steps", "30", "--out", work / "tuned")
        values = dict(line.split("=") for line in log.splitlines() if line.startswith("val_loss"))
        print(values, log.splitlines()[1])
        assert float(values["val_loss"]) < float(values["val_loss_before"])
        assert f"\n{len(AutoTokenizer.from_pretrained(folder)(Path(text).read_text()).input_ids)} tokens\n" in log
        expect_same(work / "tuned", "ROMEO:\nIs the day so young?", found)


def tiny(folder):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([MIXED * 2], vocab_size=320, special_tokens=["<|endoftext|>"])
    torch.manual_seed(0)
    shape = {"vocab_size": 320, "n_positions": 128, "n_embd": 8, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0)).eval()
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.7)
    model.save_pretrained(folder)
    tokenizer.save_model(folder)
    Path(folder, "text.txt").write_bytes((MIXED * 5).encode())
    tokens = tokenizer.encode(MIXED * 5).ids
    held_out = torch.tensor([tokens[-(len(tokens) // 10) :]])
    print(f"{len(tokens)} tokens, val_loss_before={model(held_out, labels=held_out).loss.item():.6f}")


if __name__ == "__main__":
    {"compare": compare, "tiny": tiny}[sys.argv[1]](*sys.argv[2:])
