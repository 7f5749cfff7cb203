"""The models of models/models.h in PyTorch, on the weights and data that Lacuna's benchmark saved."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from peers import Saved
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Call = Callable[[], Tensor]
HEAD_WIDTH = 64


class Model:
    """Its methods return a function without arguments, which gives the loss."""

    def __init__(self, weights: Saved, data: Saved, in_bf16: bool) -> None:
        self.weights, self.data = weights, data
        self.device = data["out"].device
        self.dtype = torch.bfloat16 if in_bf16 else torch.float32
        self.blocks = [name.removesuffix("norm1.weight") for name in weights if name.endswith(".norm1.weight")]
        self.blocks.sort(key=lambda name: int(name.split(".")[1]))

    def linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, self.weights[name + "weight"], self.weights.get(name + "bias"))

    def norm(self, x: Tensor, name: str) -> Tensor:
        """Keeps the dtype of its input, as Lacuna's norms do. Here only RMS norms lack a bias."""
        weight, bias = self.weights[name + "weight"].float(), self.weights.get(name + "bias")
        if bias is None:
            return F.rms_norm(x.float(), weight.shape, weight, 1e-5).to(x.dtype)
        return F.layer_norm(x.float(), weight.shape, weight, bias).to(x.dtype)

    def self_attention(self, x: Tensor, name: str, attend: Attend) -> Tensor:
        projected = self.linear(x, name + "in_proj_")
        keys = (projected.shape[-1] - x.shape[-1]) // 2
        q, k, v = (y.unflatten(-1, (-1, HEAD_WIDTH)) for y in projected.split([x.shape[-1], keys, keys], -1))
        if name + "q_norm.weight" in self.weights:
            q, k = self.norm(q, name + "q_norm."), self.norm(k, name + "k_norm.")
        mixed = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        return self.linear(mixed.transpose(1, 2).flatten(2), name + "out_proj.")

    def mlp(self, x: Tensor, name: str, activation: Callable[[Tensor], Tensor]) -> Tensor:
        return self.linear(activation(self.linear(x, name + "fc1.")), name + "fc2.")

    def stack(self, x: Tensor, attends: list[Attend], activation: Callable[[Tensor], Tensor]) -> Tensor:
        for block, attend in zip(self.blocks, attends, strict=True):
            x = x + self.self_attention(self.norm(x, block + "norm1."), block + "self_attn.", attend)
            x = x + self.mlp(self.norm(x, block + "norm2."), block + "mlp.", activation)
        return self.norm(x, "norm.")

    def embedded(self) -> Tensor:
        x = F.embedding(self.data["tokens"], self.weights["words"])
        return (x + self.weights["places"] if "places" in self.weights else x).to(self.dtype)

    def loss(self, logits: Tensor) -> Tensor:
        return F.cross_entropy(logits.float().flatten(0, -2), self.data["targets"].flatten())

    def word_loss(self, x: Tensor) -> Tensor:
        return self.loss(F.linear(x, self.weights["words"]))

    def gpt2(self) -> Call:
        attends: list[Attend] = [partial(F.scaled_dot_product_attention, is_causal=True)] * len(self.blocks)
        return lambda: self.word_loss(self.stack(self.embedded(), attends, partial(F.gelu, approximate="tanh")))

    def encoder(self) -> Call:
        attend = partial(F.scaled_dot_product_attention, attn_mask=self.data["is_real"][:, None, None])

        def run() -> Tensor:
            x = self.embedded()
            for block in self.blocks:
                x = self.norm(x + self.self_attention(x, block + "self_attn.", attend), block + "norm1.")
                x = self.norm(x + self.mlp(x, block + "mlp.", F.gelu), block + "norm2.")
            return self.word_loss(self.norm(x, "norm."))

        return run

    def vit(self) -> Call:
        attends: list[Attend] = [F.scaled_dot_product_attention] * len(self.blocks)

        def run() -> Tensor:
            x = self.linear(self.data["patches"], "patch.") + self.weights["places"].to(self.dtype)
            return self.loss(self.linear(self.stack(x, attends, F.gelu).mean(1), "head."))

        return run

    def turning(self, positions: Tensor, attend: Attend) -> Attend:
        angles = positions[:, None] * 10000 ** (-torch.arange(32, device=self.device) / 32)
        cos, sin = angles.cos(), angles.sin()

        def turned(x: Tensor) -> Tensor:
            a, b = x.float().chunk(2, -1)
            return torch.cat((a * cos - b * sin, b * cos + a * sin), -1).to(x.dtype)

        return lambda q, k, v: attend(turned(q), turned(k), v)

    def llama(self) -> Call:
        length, window = self.data["tokens"].shape[1], int(self.data["window"])
        attend: Attend = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        if window < length:
            mask = create_block_mask(lambda b, h, i, j: (j <= i) & (i - j < window), None, None, length, length)
            attend = partial(flex_attention, block_mask=mask, enable_gqa=True)
        attends = [self.turning(torch.arange(length, device=self.device), attend)] * len(self.blocks)
        return lambda: self.word_loss(self.stack(self.embedded(), attends, swiglu))

    def decode(self) -> Call:
        """Gives the last token's logits, from a static cache of those before."""
        tokens, capacity = self.data["tokens"], 640
        heads = (len(self.weights["blocks.0.self_attn.in_proj_weight"]) - self.weights["words"].shape[1]) // 128
        shape = (2, 1, heads, capacity, HEAD_WIDTH)
        caches = [torch.zeros(shape, dtype=self.dtype, device=self.device).unbind() for _ in self.blocks]
        caches = [(keys.clone(), values.clone()) for keys, values in caches]

        def step_at(places: Tensor) -> Call:
            seen, ids = torch.arange(capacity, device=self.device) <= places[:, None], tokens[:, places]

            def attend(keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
                keys[:, :, places], values[:, :, places] = k, v
                return F.scaled_dot_product_attention(q, keys, values, seen, enable_gqa=True)

            attends = [self.turning(places, partial(attend, *cache)) for cache in caches]
            words = self.weights["words"]
            return lambda: F.linear(self.stack(F.embedding(ids, words), attends, swiglu)[:, -1:], words)

        places = torch.arange(tokens.shape[1], device=self.device)
        step_at(places[:-1])()
        return step_at(places[-1:].clone())

    def graph_network(self) -> Call:
        rows, columns, nodes = self.data["rows"], self.data["columns"], len(self.data["features"])

        def summed(messages: Tensor) -> Tensor:
            return messages.new_zeros(nodes, *messages.shape[1:]).index_add(0, rows, messages)

        def weighed(scores: Tensor, values: Tensor) -> Tensor:
            tops = scores.new_full((nodes, 8), -torch.inf)
            tops = tops.scatter_reduce(0, rows[:, None].expand(-1, 8), scores.detach(), "amax")
            weights = (scores - tops[rows]).exp()
            return (summed(weights[..., None] * values[columns]) / summed(weights)[..., None]).flatten(1)

        def mixed(x: Tensor, layer: str) -> Tensor:
            def heads(name: str) -> Tensor:
                return self.linear(x, layer + name).view(nodes, 8, 32)

            if layer + "conv.att" in self.weights:
                sources = heads("conv.lin_l.")
                hidden = F.leaky_relu(sources[columns] + heads("conv.lin_r.")[rows], 0.2)
                return weighed((hidden * self.weights[layer + "conv.att"]).sum(-1), sources)
            if layer + "conv.att_src" in self.weights:
                values = heads("conv.lin.")
                source, target = ((values * self.weights[layer + "conv.att_" + end]).sum(-1) for end in ("src", "dst"))
                return weighed(F.leaky_relu(source[columns] + target[rows], 0.2), values)
            x = self.linear(x, layer + "map.")
            if x.shape[1] == 256:
                return summed(x[columns].float() / 15)
            q, k, v = x.view(-1, 3, 8, 32).unbind(1)
            return weighed((q[rows] * k[columns]).float().sum(-1) / 32**0.5, v)

        def run() -> Tensor:
            x = self.linear(self.data["features"], "first.")
            for layer in (f"layers.{i}." for i in range(3)):
                x = x + mixed(self.norm(x, layer + "norm."), layer).to(x.dtype).relu()
            return self.loss(self.linear(x, "last."))

        return run

    def triangle_multiplication(self, z: Tensor, name: str, equation: str) -> Tensor:
        x = self.norm(z, name + "norm.")
        sides = self.linear(x, name + "proj_gate.").sigmoid() * self.linear(x, name + "proj.")
        products = self.norm(torch.einsum(equation, *sides.chunk(2, -1)), name + "out_norm.")
        return self.linear(x, name + "gate.").sigmoid() * self.linear(products, name + "out_proj.")

    def triangle_attention(self, z: Tensor, name: str) -> Tensor:
        x = self.norm(z, name + "norm.")
        bias = self.linear(x, name + "pair_proj.").permute(2, 0, 1).contiguous()
        q, k, v = (y.unflatten(-1, (4, 32)).transpose(1, 2) for y in self.linear(x, name + "attn.qkv.").chunk(3, -1))
        if x.is_cuda:
            mixed = flex_attention(q, k, v, lambda score, b, h, i, j: score + bias[h, i, j])
        else:
            mixed = (q @ k.mT / 32**0.5 + bias).softmax(-1) @ v
        gated = self.linear(x, name + "attn.gate.").sigmoid() * mixed.transpose(1, 2).flatten(2)
        return self.linear(gated, name + "attn.out_proj.")

    def pair_block(self) -> Call:
        def run() -> Tensor:
            z = self.data["pair"][0]
            z = z + self.triangle_multiplication(z, "outgoing.", "ikc,jkc->ijc")
            z = z + self.triangle_multiplication(z, "incoming.", "kic,kjc->ijc")
            z = z + self.triangle_attention(z, "starting.")
            z = z + self.triangle_attention(z.transpose(0, 1), "ending.").transpose(0, 1)
            x = self.norm(z, "norm.")
            hidden = F.silu(self.linear(x, "transition.gate_proj.")) * self.linear(x, "transition.up_proj.")
            return (z + self.linear(hidden, "transition.down_proj.")).float().square().mean()

        return run

    llama_tiny = llama
    gcn = graph_transformer = gat = gatv2 = graph_network


def swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value
