"""vLLM with kernels that multiply by their own copy of each weight, as its oneDNN builds do."""

import torch
from vllm.model_executor.layers import utils

from holdlight_sidecar.engines.sampler import Sampler


class PackingSampler(Sampler):
    def __init__(self, *args):
        utils.dispatch_cpu_unquantized_gemm = _pack
        super().__init__(*args)


def _pack(layer, remove_weight):
    packed = layer.weight.detach().clone()
    layer.cpu_linear = lambda x, _, bias: torch.nn.functional.linear(x, packed, bias)
