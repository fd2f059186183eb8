"""The Qwen3-Omni server beside transformers' `generate`, on one mid-sized random checkpoint.

It has the published layer counts, code groups, vocabularies and experts for each token. Its widths
and its numbers of experts are a quarter of the published ones.
"""

import argparse
import functools
import itertools
import json
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

from streamflow import Client
from tests.models.omni_fixtures import TINY_CONFIG, randomise, save_tokenizer

from .harness import FASTEST_DTYPE, HEADER, interleave, listen, row, server

FRAMES = 125
NEW_TOKENS = 32
AT_ONCE = 16
SECONDS = (FRAMES * 1920 - 555) / 24000
ROPE = {"rope_scaling": {"mrope_section": [12, 10, 10]}, "head_dim": 64, "num_experts": 32}
SIZES = {
    "thinker_config": {
        "text_config": ROPE
        | {
            "num_hidden_layers": 48,
            "hidden_size": 512,
            "num_attention_heads": 16,
            "num_key_value_heads": 2,
        }
        | {"num_experts_per_tok": 8, "moe_intermediate_size": 192, "vocab_size": 152064},
        "audio_config": {"output_dim": 512},
        "vision_config": {"out_hidden_size": 512},
    },
    "talker_config": {
        "thinker_hidden_size": 512,
        "accept_hidden_layer": 24,
        "num_code_groups": 16,
        "speaker_id": {"ethan": 2302},
        "codec_pad_id": 2148,
        "codec_bos_id": 2149,
        "codec_eos_token_id": 2150,
        "codec_nothink_id": 2155,
        "codec_think_bos_id": 2156,
        "codec_think_eos_id": 2157,
        "text_config": ROPE
        | {
            "num_hidden_layers": 20,
            "hidden_size": 256,
            "num_attention_heads": 8,
            "num_key_value_heads": 1,
        }
        | {
            "num_experts_per_tok": 6,
            "moe_intermediate_size": 96,
            "shared_expert_intermediate_size": 192,
        }
        | {"intermediate_size": 512, "vocab_size": 3072},
        "code_predictor_config": {
            "num_hidden_layers": 5,
            "layer_types": ["full_attention"] * 5,
            "num_code_groups": 16,
        }
        | {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64}
        | {"intermediate_size": 768, "vocab_size": 2048},
    },
    "code2wav_config": {
        "num_hidden_layers": 8,
        "hidden_size": 256,
        "intermediate_size": 768,
        "decoder_dim": 384,
    }
    | {"num_attention_heads": 4, "num_key_value_heads": 4, "sliding_window": 72}
    | {"num_quantizers": 16, "codebook_size": 2048},
}
_numbers = itertools.count(1000)


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return base | {
        key: merged(base[key], new) if isinstance(new, dict) else new
        for key, new in changes.items()
    }


def save_checkpoint(folder: Path) -> None:
    """In bfloat16, like the published one.

    Neither the Thinker nor the Talker ever picks its stop token.
    """
    (folder / "config.json").write_text(
        json.dumps(merged(json.loads(TINY_CONFIG.read_text()), SIZES))
    )
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.Qwen3OmniMoeForConditionalGeneration(config)
    randomise(model.to_empty(device="cpu"))
    model.thinker.lm_head.weight[config.im_end_token_id] = 0
    model.talker.codec_head.weight[config.talker_config.codec_eos_token_id] = 0
    model.bfloat16().save_pretrained(folder)
    save_tokenizer(folder)


def save_topology(folder: Path, split: bool) -> str:
    """With a worker for each partition, or one for all."""
    nodes = {
        "thinker": ["audio_encoder", "vision_encoder", "thinker"],
        "talker": ["talker"],
        "code2wav": ["code2wav"],
    }
    topology = {
        "model": "qwen3_omni",
        "checkpoints": {"omni": "."},
        "partitions": {
            name: {"nodes": each, "worker": name if split else "all"}
            for name, each in nodes.items()
        },
        "nodes": {
            "thinker": {"dtype": "auto"},
            "talker": {"dtype": "auto", "max_new_tokens": FRAMES + 1},
            "code2wav": {"max_batch": 4},  # larger steps overflow a CPU's cache
        },
    }
    path = folder / f"split_{split}.yaml"
    path.write_text(json.dumps(topology))
    return str(path)


def fresh_prompts(count: int) -> list[str]:
    """32 tokens with the template.

    They differ within the first page, so that the prefix cache gives no help.
    """
    return [f"{next(_numbers)}: tell me something." for _ in range(count)]


def served(client: Client, prompts: list[str]) -> tuple[float, float]:
    """Audio seconds a second, and the milliseconds to the last request's first audio."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        started = time.perf_counter()
        meters = list(
            pool.map(
                lambda text: listen(client, "converse", {"text": text}, max_tokens=NEW_TOKENS),
                prompts,
            )
        )
    assert all(abs(meter.seconds - SECONDS) < 1e-3 for meter in meters)
    speed = len(prompts) * SECONDS / (time.perf_counter() - started)
    return speed, max(meter.first_audio for meter in meters) * 1000


def generated(model: Any, tokenizer: Any, prompts: list[str]) -> tuple[float, float]:
    """The same, from one static batch. `generate` gives no audio until it has all of it."""
    started = time.perf_counter()
    chats = [f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n" for prompt in prompts]
    ids = torch.tensor([tokenizer.encode(chat) for chat in chats])
    limits = {"thinker_max_new_tokens": NEW_TOKENS, "talker_max_new_tokens": FRAMES + 1}
    _, waves = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), thinker_eos_token_id=258, **limits
    )
    taken = time.perf_counter() - started
    assert all(abs(wave.numel() / 24000 - SECONDS) < 1e-3 for wave in waves)
    return len(prompts) * SECONDS / taken, taken * 1000


def rates(results: list[tuple[float, float]]) -> list[float]:
    return [rate for rate, _ in results]


def compare(folder: Path, runs: int) -> None:
    model = transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(
        folder, dtype=FASTEST_DTYPE
    )
    peer = functools.partial(generated, model, transformers.AutoTokenizer.from_pretrained(folder))
    print(
        f"{model.num_parameters() / 1e6:.0f}M parameters in {FASTEST_DTYPE}; "
        f"{torch.get_num_threads()} threads\n"
    )
    serve = [server(save_topology(folder, apart), "--no-deadlines") for apart in (False, True)]
    with serve[0] as (whole, _), serve[1] as (split, _):
        ours = {"one worker": Client(whole), "three workers": Client(split)}
        contenders = {name: functools.partial(served, client) for name, client in ours.items()} | {
            "peer": peer
        }
        interleave(contenders, [fresh_prompts(1)])
        alone = interleave(contenders, [fresh_prompts(1) for _ in range(runs)])
        many = interleave(contenders, [fresh_prompts(AT_ONCE) for _ in range(runs)])
    print(HEADER)
    for name in ours:
        row(
            f"Audio seconds a second at 1, {name}",
            rates(alone[name]),
            "generate",
            rates(alone["peer"]),
        )
        for how, results in (("one at a time", alone), ("as one batch", many)):
            work = f"Audio seconds a second at {AT_ONCE}, {name}"
            row(work, rates(many[name]), f"generate, {how}", rates(results["peer"]))
        our_ms, peer_ms = ([ms for _, ms in alone[each]] for each in (name, "peer"))
        row(
            f"First audio of a 10 s reply, ms, {name}", our_ms, "generate", peer_ms, lower_wins=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", "Passing `repetition_penalty`")
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint(Path(folder))
        compare(Path(folder), runs)


if __name__ == "__main__":
    main()
