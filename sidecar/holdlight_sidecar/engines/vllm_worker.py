"""Runs inside each vLLM worker: swap the weights, then prove that the kernels compute with the new ones."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from holdlight_sidecar.checkpoints.tensors import Tensor
from holdlight_sidecar.engines.loading import mapped_tensors

PROBED_COLUMNS = 4
PROBED_ROWS = 256


def describe_tensors(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """As plain values, which vLLM can send to its workers without pickling."""
    return {name: [str(tensor.file), tensor.stored_name] for name, tensor in tensors.items()}


class SwapExtension:
    """vLLM mixes this into its worker class."""

    def holdlight_swap(self: Any, described: dict[str, list[str]], head_name: str) -> None:
        tensors = {name: Tensor(Path(file), stored, (), 0, 0) for name, (file, stored) in described.items()}
        self.reload_weights(weights_iterator=mapped_tensors(tensors))
        if self.model_config.quantization is None:
            prove_swap(self.get_model(), tensors, head_name, self.model_config.dtype)


@torch.inference_mode()
def prove_swap(model: Any, tensors: Mapping[str, Tensor], head_name: str, dtype: torch.dtype) -> None:
    """Some kernels keep a packed copy of a weight, which a reload can leave as it was."""
    from vllm.model_executor.layers.linear import RowParallelLinear

    layers = {
        f"{name.removesuffix('.base_layer')}.weight": layer
        for name, layer in model.named_modules()
        if isinstance(layer, RowParallelLinear)
    }
    if head := getattr(model, "lm_head", None):
        layers[head_name] = head = getattr(head, "base_layer", head)
        # A tied head is not reloaded itself, so nothing has packed it again.
        if head_name != "lm_head.weight":
            head.quant_method.process_weights_after_loading(head)
    for name, stored in mapped_tensors({name: tensors[name] for name in layers.keys() & tensors.keys()}):
        if not _computes_with(layers[name], stored, dtype):
            raise RuntimeError(f"after the swap, {name} still computes with other weights")


def _computes_with(layer: Any, stored: torch.Tensor, dtype: torch.dtype) -> bool:
    """Unit vectors draw a layer's columns out exactly. The first rank has the first rows and columns."""
    if getattr(layer, "tp_rank", 0):
        return True
    width = getattr(layer, "input_size_per_partition", None) or layer.embedding_dim
    units = torch.eye(PROBED_COLUMNS, width, dtype=dtype, device=layer.weight.device)
    columns = layer.quant_method.apply(layer, units, None).T[: min(PROBED_ROWS, *stored.shape)].cpu()
    # GPT-2 and its kin store their matrices transposed.
    corners = (matrix[: len(columns), :PROBED_COLUMNS].to(dtype) for matrix in (stored, stored.T))
    return any(torch.allclose(columns, corner, rtol=1e-6, atol=0, equal_nan=True) for corner in corners)
