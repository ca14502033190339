"""Sampling on vLLM."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import vllm
from vllm.sampling_params import RequestOutputKind

from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.engines.interface import EngineSpec, Generated, Request
from holdlight_sidecar.engines.vllm_model import VllmModel


class VllmEngine:
    def __init__(self, spec: EngineSpec, dtype: str, context: int) -> None:
        self.version: str = vllm.__version__
        self._settings = spec.settings
        self._model = VllmModel(spec, dtype, context)
        self._engine = self._model.engine
        self._ids = count(1)

    def load(self, weights: Weights) -> None:
        self._model.load(weights)

    def generate(self, requests: Sequence[Request]) -> Iterator[list[Generated]]:
        settings, batch = self._settings, next(self._ids)
        for index, request in enumerate(requests):
            sampling = vllm.SamplingParams(
                temperature=settings.temperature,
                top_p=settings.top_p,
                max_tokens=request.max_tokens,
                seed=request.seed if settings.temperature else None,
                stop=settings.stop,
                detokenize=bool(settings.stop),
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            prompt = {"type": "token", "prompt_token_ids": list(request.tokens)}
            self._engine.add_request(f"{index}-{batch}", prompt, sampling, lora_request=self._model.adapter)
        while self._engine.has_unfinished_requests():
            yield [_generated(output) for output in self._engine.step() if output.finished]


def _generated(output: Any) -> Generated:
    [completion] = output.outputs
    if completion.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM ended a request with {completion.finish_reason!r}")
    return Generated(
        int(output.request_id.partition("-")[0]), list(completion.token_ids), completion.finish_reason
    )
