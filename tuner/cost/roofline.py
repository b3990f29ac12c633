"""A rough profile from a model's shape and a GPU's data sheet, for a first plan without any measurement."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from phasetune.errors import InputError
from phasetune.tuner.cost.step import StepCost
from phasetune.tuner.profile import EngineTraits, Profile


class Gpu(NamedTuple):
    memory_gib: float
    terabytes_per_second: float
    teraflops: float
    """Dense, at 16 bits."""
    link_gigabytes_per_second: float
    """To its peers, one way."""
    fp8: bool


GPUS = {
    "a10g": Gpu(22.5, 0.6, 70, 16, False),
    "a100-40gb": Gpu(40, 1.555, 312, 300, False),
    "a100-80gb": Gpu(80, 2.039, 312, 300, False),
    "b200": Gpu(179, 8.0, 2250, 900, True),
    "h100-80gb": Gpu(79.6, 3.35, 989, 450, True),
    "h100-pcie": Gpu(79.6, 2.0, 756, 64, True),
    "h200": Gpu(140, 4.8, 989, 450, True),
    "l4": Gpu(22.5, 0.3, 121, 32, True),
    "l40s": Gpu(45, 0.864, 362, 32, True),
    "mi300x": Gpu(192, 5.3, 1307, 448, True),
    "rtx-4090": Gpu(24, 1.008, 165, 32, True),
    "rtx-pro-6000": Gpu(95.6, 1.792, 503, 64, True),
}
ALIASES = {"a100": "a100-80gb", "h100": "h100-80gb"}
WEIGHT_BYTES = {"bf16": 2.0, "fp16": 2.0, "fp8": 1.0, "int8": 1.0, "int4": 0.5}
# Shares of the data sheet that serving reaches, and what each layer's launches and all-reduces cost.
BANDWIDTH_SHARE, COMPUTE_SHARE, ATTENTION_SHARE, LINK_SHARE = 0.8, 0.7, 0.5, 0.6
LAYER_SECONDS, ALL_REDUCE_SECONDS = 60e-6, 25e-6
MEMORY_SHARE, ACTIVATION_BYTES = 0.9, 1.5 * 2**30
ROUGHNESS = 2.5


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    attention_width: int
    cached_values_per_layer: int
    parameters: float
    active_parameters: float
    """Those that one token is multiplied by."""


def model_shape(config: Any) -> Shape:
    """From a Hugging Face config.json."""
    if not isinstance(config, dict):
        raise InputError("the model config is not a JSON object")
    if isinstance(config.get("text_config"), dict):
        config = config | config["text_config"]

    def field(*names: str, default: int | None = None) -> int:
        value = next((config[name] for name in names if config.get(name)), default)
        if not isinstance(value, int) or value < 0:
            raise InputError(f"the model config has no whole number {names[0]}; is it a transformer's config.json?")
        return value

    layers, hidden = field("num_hidden_layers", "n_layer"), field("hidden_size", "n_embed", "n_embd")
    heads = field("num_attention_heads", "n_head")
    head_size = field("head_dim", default=hidden // heads)
    cached = 2 * field("num_key_value_heads", default=heads) * head_size
    attention = hidden * (2 * heads * head_size + cached)
    if latent := field("kv_lora_rank", default=0):
        cached = latent + field("qk_rope_head_dim", default=0)
    # Models that state a feed-forward width are gated, with three matrices; older ones have two, four times as wide.
    width = field("intermediate_size", default=0)
    feed_forward = active = 3 * hidden * width or 8 * hidden * hidden
    if experts := field("num_local_experts", "num_experts", "n_routed_experts", default=0):
        expert, shared = (
            3 * hidden * field("moe_intermediate_size", default=width),
            field("n_shared_experts", default=0),
        )
        feed_forward, active = expert * (experts + shared), expert * (field("num_experts_per_tok") + shared)
    embeddings = field("vocab_size") * hidden * (1 if config.get("tie_word_embeddings", not width) else 2)
    return Shape(
        layers,
        hidden,
        heads * head_size,
        cached,
        layers * (attention + feed_forward) + embeddings,
        layers * (attention + active),
    )


def stated_dtype(config: dict[str, Any]) -> str:
    quantization = config.get("quantization_config")
    if not isinstance(quantization, dict):
        return "bf16"
    if "fp8" in str(quantization.get("quant_method")):
        return "fp8"
    if quantization.get("bits") not in (4, 8):
        raise InputError("cannot tell the weights' width from the model's quantization_config; give --dtype")
    return f"int{quantization['bits']}"


def roofline(shape: Shape, gpu_name: str, gpus: int = 1, dtype: str = "bf16") -> Profile:
    gpu = GPUS.get(ALIASES.get(gpu_name.lower(), gpu_name.lower()))
    if gpu is None:
        raise InputError(f"no GPU is called {gpu_name!r}; choose from {', '.join(GPUS)}")
    if dtype not in WEIGHT_BYTES:
        raise InputError(f"no weight type is called {dtype!r}; choose from {', '.join(WEIGHT_BYTES)}")
    weight_bytes, token_bytes = shape.parameters * WEIGHT_BYTES[dtype], 2 * shape.layers * shape.cached_values_per_layer
    usable = gpus * (gpu.memory_gib * 2**30 * MEMORY_SHARE - ACTIVATION_BYTES)
    kv_tokens = int((usable - weight_bytes) / token_bytes)
    if kv_tokens < 2048:
        raise InputError(
            f"the model does not fit: its {shape.parameters / 1e9:.0f}B parameters take {weight_bytes / 2**30:.0f} GiB "
            f"in {dtype}, and {gpus} x {gpu_name} leaves {usable / 2**30:.0f} GiB for weights and KV cache; "
            "raise --gpus-per-replica or choose a smaller --dtype"
        )
    bandwidth, flops = gpus * gpu.terabytes_per_second * 1e12 * BANDWIDTH_SHARE, gpus * gpu.teraflops * 1e12
    # Each layer all-reduces its 16-bit activations twice, and a ring sends each byte twice.
    exchanged = 2 * shape.layers * 2 * shape.hidden * 2 * (gpus - 1) / gpus
    cost = StepCost(
        fixed=shape.layers * (LAYER_SECONDS + 2 * ALL_REDUCE_SECONDS * (gpus > 1)),
        weights=weight_bytes / bandwidth,
        per_token=2 * shape.active_parameters / (flops * COMPUTE_SHARE * (2 if dtype == "fp8" and gpu.fp8 else 1))
        + exchanged / (gpu.link_gigabytes_per_second * 1e9 * LINK_SHARE),
        per_cached_token=token_bytes / bandwidth,
        per_attention_pair=4 * shape.layers * shape.attention_width / (flops * ATTENTION_SHARE),
    )
    return Profile(
        evidence=("roofline",),
        cost=cost,
        alternatives=tuple(StepCost.of([term * factor for term in cost.terms()]) for factor in (0.8, ROUGHNESS)),
        engine=EngineTraits(kv_tokens=kv_tokens, kv_transfer_seconds_per_token=token_bytes / 25e9),
        gpus_per_replica=gpus,
    )
