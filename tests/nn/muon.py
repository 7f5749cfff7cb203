#!/usr/bin/env python3
"""Usage: tests/nn/muon.py FILE.npz

Writes matrices, gradients, and where torch.optim.Muon takes them, as in tests/data/muon. It needs PyTorch 2.9 or later.
"""

import sys

import numpy as np
import torch

SETTINGS = {
    "usual": {},
    "plain": {"momentum": 0.5, "weight_decay": 0.5, "nesterov": False, "ns_steps": 3},
    "matched": {"adjust_lr_fn": "match_rms_adamw"},
}

torch.manual_seed(0)
arrays = {}
for name, shape in {"wide": (8, 24), "tall": (24, 8)}.items():
    start, grads = torch.randn(shape), torch.randn(4, *shape)
    arrays |= {f"{name}.start": start, f"{name}.grads": grads}
    for kind, settings in SETTINGS.items():
        matrix = start.clone().requires_grad_()
        optimizer = torch.optim.Muon([matrix], lr=0.1, **settings)
        for grad in grads:
            matrix.grad = grad.clone()
            optimizer.step()
        arrays[f"{name}.{kind}"] = matrix.detach()
        arrays[f"{name}.{kind}.momentum"] = optimizer.state[matrix]["momentum_buffer"]
np.savez(sys.argv[1], **{name: x.numpy() for name, x in arrays.items()})
