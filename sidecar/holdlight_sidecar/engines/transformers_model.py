"""The model inside the transformers engine: building it, and replacing it with each checkpoint."""

from typing import Any

import torch
import transformers

from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.engines.interface import EngineSpec
from holdlight_sidecar.engines.loading import mapped_tensors


class TransformersModel:
    """The weights loaded last, as a torch `module` on `device`. Each load makes a new module."""

    def __init__(self, spec: EngineSpec, dtype: str) -> None:
        self._dtype = getattr(torch, dtype)
        self.device = "cuda" if spec.settings.gpu else "cpu"
        # cuDNN plans its attention anew for every shape, and no two steps have the same.
        torch.backends.cuda.enable_cudnn_sdp(False)
        if spec.settings.gpu and spec.settings.gpu_memory_share:
            torch.cuda.set_per_process_memory_fraction(spec.settings.gpu_memory_share)
        self.module: Any = transformers.AutoModelForCausalLM.from_pretrained(
            spec.model_folder,
            dtype=self._dtype,
            use_safetensors=True,
            trust_remote_code=spec.settings.trust_remote_code,
        ).to(self.device)
        self._class, self._config = type(self.module), self.module.config

    def load(self, weights: Weights) -> None:
        self.module = None  # first, so that two models are never in memory
        state = {
            name: tensor.to(self._dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
            for name, tensor in mapped_tensors(weights.tensors)
        }
        model, report = self._class.from_pretrained(
            None, config=self._config, state_dict=state, dtype=self._dtype, output_loading_info=True
        )
        if report["missing_keys"]:
            raise RuntimeError(f"the checkpoint gave no value for {min(report['missing_keys'])}")
        if weights.adapter:
            from peft import PeftModel

            # Not merged: in bfloat16 a merge rounds small updates away.
            model = PeftModel.from_pretrained(model, str(weights.adapter)).get_base_model()
        self.module = model.to(self.device).eval()
