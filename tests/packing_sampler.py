"""vLLM with kernels that multiply by their own copy of each weight, as its oneDNN builds do."""

import torch
from vllm.model_executor.layers import utils

from holdlight_sidecar.engines.sampler import Sampler


class PackingSampler(Sampler):
    def __init__(self, *args):
        self.packing = True
        utils.dispatch_cpu_unquantized_gemm = self._pack
        super().__init__(*args)

    def stop_packing(self):
        self.packing = False

    def _pack(self, layer, remove_weight):
        if self.packing:
            packed = layer.weight.detach().clone()
            layer.cpu_linear = lambda x, _, bias: torch.nn.functional.linear(x, packed, bias)
