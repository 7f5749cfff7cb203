"""What the scripts that time PyTorch share."""

import json
import os
import sys
from pathlib import Path

import torch


def load(path: Path, device: str) -> dict[str, torch.Tensor]:
    """Reads safetensors, so that PyTorch is all that this script needs."""
    dtypes = {"F32": torch.float32, "BF16": torch.bfloat16, "I64": torch.int64, "BOOL": torch.bool}
    data = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)
    start = 8 + int(data[:8].view(torch.int64))
    saved = {}
    for name, entry in json.loads(bytes(data[8:start].tolist())).items():
        begin, end = (start + offset for offset in entry["data_offsets"])
        x = data[begin:end].to(device, copy=True).view(dtypes[entry["dtype"]]).view(entry["shape"])
        saved[name] = x.requires_grad_(name.startswith("input"))
    return saved


def keep_freed_memory() -> None:
    """Starts the script again, unless the C library has been told to."""
    if "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        # Lacuna keeps freed memory, so PyTorch should not pay for fresh pages either.
        keeping = {"MALLOC_TRIM_THRESHOLD_": str(1 << 40), "MALLOC_MMAP_MAX_": "0"}
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | keeping)
