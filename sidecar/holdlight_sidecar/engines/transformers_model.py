"""The model inside the transformers engine: building it, and replacing it with each checkpoint."""

from itertools import chain
from typing import Any

import torch

from holdlight_sidecar.checkpoints.loading import ModelBuilder
from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.engines.interface import EngineSpec


class TransformersModel:
    """The weights loaded last, as a torch `module` on `device`. Each load makes a new module."""

    def __init__(self, spec: EngineSpec, dtype: str) -> None:
        self.device = "cuda" if spec.settings.gpu else "cpu"
        self.module: Any = None
        self._dtype = getattr(torch, dtype)
        self._builder = ModelBuilder(spec.model_folder, spec.settings.trust_remote_code)
        # cuDNN plans its attention anew for every shape, and no two steps have the same.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if spec.settings.gpu and spec.settings.gpu_memory_share:
            torch.cuda.set_per_process_memory_fraction(spec.settings.gpu_memory_share)
        self.load(spec.start)

    def load(self, weights: Weights) -> None:
        self.module = None  # first, so that two models are never in memory
        model = self._builder.build(weights, self._dtype, self.device)
        if self.device == "cpu":
            # The trainer may still write to the files that they are views of.
            for tensor in chain(model.parameters(), model.buffers()):
                tensor.data = tensor.data.clone()
        # An adapter is not merged, since in bfloat16 a merge rounds its updates.
        self.module = model.get_base_model() if weights.is_adapter else model
