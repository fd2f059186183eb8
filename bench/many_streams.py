"""A one-layer model, served over HTTP to 256 clients, beside one static batch of `generate`.

The model takes almost no time, so this measures all else that a token costs on its way to a client.
"""

import argparse
import asyncio
import itertools
import json
import string
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from .harness import HEADER, interleave, row, server, variant_of

REQUESTS = 256
NEW_TOKENS = 128
VOCABULARY = 1024
SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1}
_numbers = itertools.count(1000)


def write_checkpoint(folder):
    """Every token is a whole piece of text, so each gives the client an event."""
    letters = string.ascii_letters + string.digits + ":."
    pieces = ["</s>", "Ġ", "Ċ", *letters, *map("".join, itertools.product(letters, repeat=2))]
    vocabulary = {piece: index for index, piece in enumerate(pieces[:VOCABULARY])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.save_pretrained(folder)

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, eos_token_id=0, **sizes)
    model = LlamaForCausalLM(config).eval()
    model.save_pretrained(folder)
    return model, tokenizer


def fresh_prompts():
    return [f"{next(_numbers)}. Tell me a story." for _ in range(REQUESTS)]


def by_generate(model, tokenizer, prompts):
    started = time.perf_counter()
    inputs = tokenizer([f"user: {prompt}\nassistant:" for prompt in prompts], return_tensors="pt")
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    ids = model.generate(**inputs, do_sample=True, pad_token_id=0, **lengths, **SAMPLING)
    tokenizer.batch_decode(ids)
    return REQUESTS * NEW_TOKENS / (time.perf_counter() - started)


async def chat(url, prompt, stream):
    """Over a plain socket, since an SDK would take more of the two cores than the server does."""
    fields = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": NEW_TOKENS,
        "ignore_eos": True,
        "stream": stream,
        "stream_options": {"include_usage": True},
    }
    body = json.dumps(fields | SAMPLING)
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    writer.write((head + body).encode())
    reply = await reader.read()
    writer.close()
    assert f'"completion_tokens": {NEW_TOKENS}'.encode() in reply, reply[-300:]
    assert not stream or reply.count(b'"content"') > 0.9 * NEW_TOKENS


def served(url, prompts, stream):
    async def all_chats():
        await asyncio.gather(*(chat(url, prompt, stream) for prompt in prompts))

    started = time.perf_counter()
    asyncio.run(all_chats())
    return REQUESTS * NEW_TOKENS / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as name, torch.inference_mode():
        folder = Path(name)
        model, tokenizer = write_checkpoint(folder / "llm")
        settings = {"dtype": "float32", "max_batch": REQUESTS, "kv_cache_tokens": 1 << 16}
        topology = variant_of("voice", folder, tasks=["chat"], nodes={"thinker": settings})
        with server(topology, "--checkpoint", str(folder / "llm")) as (url, _):
            contenders = {
                "whole": lambda _: served(url, fresh_prompts(), stream=False),
                "streamed": lambda _: served(url, fresh_prompts(), stream=True),
                "generate": lambda _: by_generate(model, tokenizer, fresh_prompts()),
            }
            interleave(contenders, [None])
            rates = interleave(contenders, [None] * runs)
    print(HEADER)
    for kind in ("whole", "streamed"):
        row(f"tokens a second at {REQUESTS}, {kind}", rates[kind], "generate", rates["generate"])


if __name__ == "__main__":
    main()
