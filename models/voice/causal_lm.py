"""Llama, Qwen2 and Qwen3 checkpoints, on the shared decoder."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from streamflow import CheckpointError
from streamflow.checkpoints import Weights, read_config
from streamflow.engines import TokenStep
from streamflow.layers import Decoder, DecoderConfig, Embedding, Linear, Rotary

_MODEL_TYPES = ("llama", "qwen2", "qwen3")


def read_lm_config(folder: Path) -> Any:
    config = read_config(folder, _MODEL_TYPES)
    if config.hidden_act != "silu":
        raise CheckpointError(f"{folder} uses the activation {config.hidden_act!r}; only silu is supported.")
    return config


def decoder_config(config: Any) -> DecoderConfig:
    attention_bias = getattr(config, "attention_bias", False)
    layer_types = getattr(config, "layer_types", None) or ()
    return DecoderConfig(
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        mlp_width=config.intermediate_size,
        norm_eps=config.rms_norm_eps,
        qkv_bias=attention_bias or config.model_type == "qwen2",
        output_bias=attention_bias,
        mlp_bias=getattr(config, "mlp_bias", False),
        qk_norm=config.model_type == "qwen3",
        windows=tuple(config.sliding_window if kind == "sliding_attention" else None for kind in layer_types),
    )


def _rope(config: Any, head_size: int) -> tuple[Tensor, float]:
    """Each channel pair's frequency, and the factor on sines and cosines."""
    kind = config.rope_parameters["rope_type"]
    if kind == "default":
        return 1 / config.rope_parameters["rope_theta"] ** (torch.arange(0, head_size, 2) / head_size), 1.0
    if kind not in ("linear", "llama3", "yarn"):  # the others change with the length, which stale keys cannot follow
        raise CheckpointError(f"RoPE scaling of type {kind!r} is not supported; linear, llama3 and yarn are.")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    return ROPE_INIT_FUNCTIONS[kind](config)


class CausalLM:
    def __init__(self, weights: Weights, config: Any) -> None:
        shape = decoder_config(config)
        frequencies, self._rope_scale = _rope(config, shape.head_size)
        self._frequencies = frequencies.to(weights.device)
        self.kv_shape = shape.kv_shape
        self._embed = Embedding(weights.under("model.embed_tokens"), config.vocab_size, shape.width)
        self._decoder = Decoder(weights.under("model"), shape)
        if "lm_head.weight" in weights or not config.tie_word_embeddings:
            self._head = Linear.load(weights, shape.width, {"lm_head": config.vocab_size})
        else:
            self._head = self._embed.tied_head()
        weights.finish(ignore=["*.rotary_emb.inv_freq"])

    def __call__(self, step: TokenStep, ids: Tensor) -> dict[str, Tensor]:
        x = self._embed(ids)
        rotary = Rotary(step.positions[:, None] * self._frequencies, x.dtype, self._rope_scale)
        logits = self._head(self._decoder(x, step, rotary).index_select(0, step.last_rows))
        return {"token": step.sample(logits), "logits": logits}
