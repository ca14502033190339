"""Tensors from checked weights."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack

import torch
from safetensors import safe_open

from holdlight_sidecar.checkpoints.tensors import Tensor


def mapped_tensors(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """Views of the files themselves: copy whatever is to be kept."""
    with ExitStack() as stack:
        files = {
            file: stack.enter_context(safe_open(file, "pt")) for file in {t.file for t in tensors.values()}
        }
        for name, tensor in tensors.items():
            yield name, files[tensor.file].get_tensor(tensor.stored_name)
