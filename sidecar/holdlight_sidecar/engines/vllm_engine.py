"""Decoding on vLLM, which batches requests continuously."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import vllm
from vllm.sampling_params import RequestOutputKind

from holdlight_sidecar.engines.interface import EngineSpec, Generated, TokenRequest
from holdlight_sidecar.engines.vllm_model import VllmModel
from holdlight_sidecar.engines.vllm_parsers import choose_parsers
from holdlight_sidecar.engines.vllm_server import VllmServer


class VllmDecoder(VllmModel):
    """A `Decoder` on vLLM. Given `on_decoder_thread`, it also serves harnesses, in the same batch."""

    def __init__(
        self,
        spec: EngineSpec,
        dtype: str,
        context: int,
        tokenizer: Any,
        on_decoder_thread: Callable[[Callable[[], None]], None] | None,
    ) -> None:
        self.version: str = vllm.__version__
        options = dict(spec.settings.vllm_option)
        parsers = choose_parsers(tokenizer, options) if on_decoder_thread else None
        options.pop("tool_call_parser", None)  # an option of the server alone
        if parsers and parsers.reasoning:
            options["reasoning_parser"] = parsers.reasoning  # so that a forced format starts after reasoning
        settings = spec.settings.model_copy(update={"vllm_option": options})
        super().__init__(replace(spec, settings=settings), dtype, context)
        self.server: Any = None
        if parsers and on_decoder_thread:
            self.server = VllmServer(self, parsers, settings.harness_host, on_decoder_thread)

    @property
    def busy(self) -> bool:
        return bool(self.engine.has_unfinished_requests())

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
                # A stop can be a special token.
                skip_special_tokens=False,
                spaces_between_special_tokens=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            prompt = {"type": "token", "prompt_token_ids": list(request.tokens)}
            adapter = self.adapters[request.adapter] if request.adapter else self.adapter
            self.engine.add_request(str(request.key), prompt, sampling, lora_request=adapter)

    def abort(self, keys: Collection[int]) -> None:
        self.engine.abort_request([str(key) for key in keys])

    def step(self) -> list[Generated]:
        outputs = self.engine.step()
        if self.server:
            outputs = self.server.deliver(outputs)
        return [_generated(output) for output in outputs if output.finished]


def _generated(output: Any) -> Generated:
    [completion] = output.outputs
    if completion.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM ended a request with {completion.finish_reason!r}")
    return Generated(int(output.request_id), list(completion.token_ids), completion.finish_reason)
