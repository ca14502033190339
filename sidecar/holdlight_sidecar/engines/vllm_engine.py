"""Decoding on vLLM, which batches requests continuously."""

from collections.abc import Collection, Sequence
from typing import Any

import vllm
from vllm.sampling_params import RequestOutputKind

from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.engines.decoder import Generated, TokenRequest
from holdlight_sidecar.engines.interface import EngineSpec
from holdlight_sidecar.engines.vllm_model import VllmModel


class VllmDecoder:
    def __init__(self, spec: EngineSpec, dtype: str, context: int) -> None:
        self.version: str = vllm.__version__
        self._model = VllmModel(spec, dtype, context)
        self._engine = self._model.engine

    @property
    def busy(self) -> bool:
        return bool(self._engine.has_unfinished_requests())

    def load(self, weights: Weights) -> None:
        self._model.load(weights)

    def add(self, requests: Sequence[TokenRequest]) -> None:
        for request in requests:
            settings = request.sampling
            sampling = vllm.SamplingParams(
                temperature=settings.temperature,
                top_p=settings.top_p,
                max_tokens=request.max_tokens,
                seed=request.seed if settings.temperature else None,
                stop=settings.stop,
                stop_token_ids=sorted(request.stop_token_ids),
                detokenize=bool(settings.stop),
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            prompt = {"type": "token", "prompt_token_ids": list(request.tokens)}
            self._engine.add_request(str(request.key), prompt, sampling, lora_request=self._model.adapter)

    def abort(self, keys: Collection[int]) -> None:
        self._engine.abort_request([str(key) for key in keys])

    def step(self) -> list[Generated]:
        return [_generated(output) for output in self._engine.step() if output.finished]


def _generated(output: Any) -> Generated:
    [completion] = output.outputs
    if completion.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM ended a request with {completion.finish_reason!r}")
    return Generated(int(output.request_id), list(completion.token_ids), completion.finish_reason)
