"""How the frozen set is sampled, and on what."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    model_validator,
)

from holdlight.channel import split_address
from holdlight_sidecar.endpoint.target import ENDPOINT_KEY, BaseUrl, Options, RequestOptions, Target

_THE_JUDGES_TOO = ("endpoint_retries", "endpoint_timeout")
_OWN_ENGINE = ("engine", "gpu", "gpu_memory_share", "dtype", "vllm_option", "ray")


def _ray_address(text: str | None) -> str | None:
    if text and text != "auto":
        split_address(text)
        if "/" in text:
            raise ValueError("write it as the head's HOST:PORT, and run the sidecar on one of the nodes")
    return text or None


def _amounts(value: Any) -> Any:
    """Unlike an option's, a resource's name keeps its hyphens."""
    if isinstance(value, list):
        value = {name: amount for name, _, amount in (str(pair).partition("=") for pair in value)}
    if isinstance(value, dict) and value.keys() & {"CPU", "GPU"}:
        raise ValueError("give those as --ray-cpus and --ray-gpus")
    return value


class EngineSettings(BaseModel):
    """The settings that say which engine runs, and where."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    model: str | None = Field(
        default=None,
        description="the starting model: a Hugging Face name, a folder, or its name at --endpoint",
    )
    engine: Literal["auto", "vllm", "transformers"] = Field(
        default="auto", description="vllm or transformers; auto takes vLLM where it is installed"
    )
    gpu: str | None = Field(
        default=None,
        pattern=r"^[\w-]+(,[\w-]+)*$",
        description="the GPUs to use, as nvidia-smi numbers them (7, or 6,7); without this, the CPU",
    )
    gpu_memory_share: float | None = Field(
        default=None, gt=0, le=1, description="share of each GPU's memory; needed where one is in use"
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="auto is bfloat16 where the processor has it, else float32"
    )
    vllm_option: Options = Field(default_factory=dict, description="KEY=VALUE for vllm.LLM; repeatable")
    trust_remote_code: bool = Field(default=False, description="run the model's own Python code")
    engine_timeout: float = Field(
        default=1800, gt=0, description="seconds without progress before the engine is restarted"
    )
    harness_host: str = Field(
        default="127.0.0.1",
        min_length=1,
        description="this machine's address at which harnesses reach the engine",
    )

    endpoint: BaseUrl = Field(
        default=None,
        description=f"sample on this OpenAI-compatible API (http://HOST:PORT/v1); its key is {ENDPOINT_KEY}",
    )
    endpoint_concurrency: int = Field(default=16, ge=1, le=512, description="requests in flight")
    endpoint_rpm: float | None = Field(default=None, gt=0, description="most requests a minute")
    endpoint_retries: int = Field(
        default=8, ge=0, le=100, description="further tries of a failed request, the judge's too"
    )
    endpoint_timeout: float = Field(default=600, gt=0, description="seconds for one request, the judge's too")
    endpoint_option: RequestOptions = Field(
        default_factory=dict, description="KEY=VALUE to add to each request, or KEY=null to drop; repeatable"
    )
    plain_http_key: bool = Field(default=False, description="send a key over http:// to another machine")

    ray: Annotated[str | None, AfterValidator(_ray_address)] = Field(
        default=None, description="run the engines on this Ray cluster: the head's HOST:PORT, or auto"
    )
    ray_workers: int = Field(default=1, ge=1, le=1024, description="engines to share each read among")
    ray_gpus: int | None = Field(
        default=None, ge=0, description="GPUs for each, tensor parallel; 1 if the cluster has any, else 0"
    )
    ray_cpus: int = Field(default=1, ge=0, description="CPUs for each")
    ray_resource: Annotated[dict[str, PositiveFloat], BeforeValidator(_amounts)] = Field(
        default_factory=dict, description="NAME=AMOUNT of a custom resource for each; repeatable"
    )
    ray_shard: int | None = Field(
        default=None, ge=1, description="most samples that a worker takes at once; 256 on GPUs, else 32"
    )
    ray_wait: float = Field(default=120, gt=0, description="seconds to wait for room for a first worker")
    ray_copy_weights: bool = Field(default=False, description="send weights even to nodes that can see them")

    @model_validator(mode="after")
    def _one_engine(self) -> Self:
        if self.endpoint and not self.model:
            raise ValueError("--endpoint needs --model, the name that the server knows the model by")
        if self.endpoint and (flag := self._first_changed(*_OWN_ENGINE)):
            raise ValueError(f"{flag} is for an engine that Holdlight starts; leave it out with --endpoint")
        if self.ray and self.gpu:
            raise ValueError("Ray chooses the GPUs, so leave --gpu out; --ray-gpus says how many")
        for kind in ("ray", "endpoint"):
            its_own = (name for name in EngineSettings.model_fields if name.startswith(f"{kind}_"))
            flag = self._first_changed(*(name for name in its_own if name not in _THE_JUDGES_TOO))
            if flag and not getattr(self, kind):
                raise ValueError(f"{flag} needs --{kind}")
        return self

    def _first_changed(self, *names: str) -> str | None:
        """The flag of the first of these settings that is not at its default."""
        for name in names:
            if getattr(self, name) != type(self).model_fields[name].get_default(call_default_factory=True):
                return "--" + name.replace("_", "-")
        return None

    def endpoint_target(self) -> Target | None:
        if not (self.endpoint and self.model):
            return None
        return self._target("endpoint", self.endpoint, self.model, ENDPOINT_KEY)

    def _target(self, role: str, url: str, model: str, key_variable: str) -> Target:
        """The endpoint and the judge each have their own limits and options, named after their role."""
        return Target(
            role=role,
            url=url,
            model=model,
            key_variable=key_variable,
            concurrency=getattr(self, f"{role}_concurrency"),
            rpm=getattr(self, f"{role}_rpm"),
            retries=self.endpoint_retries,
            timeout=self.endpoint_timeout,
            options=getattr(self, f"{role}_option"),
            plain_http_key=self.plain_http_key,
        )


class SamplingSettings(BaseModel):
    """The settings that say how one set's cases are put to the model and sampled."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    max_tokens: int = Field(default=1024, ge=1, le=2**20, description="most tokens in a completion")
    temperature: float = Field(default=0.0, ge=0, description="0 is greedy")
    top_p: float = Field(default=1.0, gt=0, le=1, description="nucleus sampling")
    samples: int = Field(default=1, ge=1, le=1024, description="completions per case; needs a temperature")
    sampling_seed: int = Field(default=0, ge=0, lt=2**32, description="seeds every sample")
    fresh_seeds: bool = Field(default=False, description="draw new random numbers for each read")
    stop: list[Annotated[str, Field(min_length=1)]] = Field(
        default_factory=list, description="text that ends a completion; repeatable"
    )
    system_prompt: str | None = Field(default=None, description="for cases that have none of their own")
    chat_template: bool = Field(default=True, description="wrap text prompts in the model's chat template")
    template_option: Options = Field(
        default_factory=dict, description="KEY=VALUE for the chat template, like enable_thinking=false"
    )
