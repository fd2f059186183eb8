"""On a CPU a seed fixes every bit of a reply, whatever the engine does to serve it."""

import numpy as np
import pytest
import torch

from streamflow import Audio, Pipeline
from tests.kernels.test_invariance import needs_c_products, threads

from .omni_fixtures import CONVERSATIONS, Omni
from .orpheus_fixtures import Choir
from .stage import Stage, listed, topology_with
from .voice_fixtures import PUBLISHED, SENTENCES, at_16k, cluster_of, component

pytestmark = needs_c_products

QUESTION = " ".join(SENTENCES)  # longer than a block of attention
SEEDED = {
    "seed": 7,
    "temperature": 1,
    "top_p": 0.9,
    "max_tokens": 12,
    "ignore_eos": True,
    "logprobs": 3,
}
NEIGHBOURS = [
    {"temperature": 0},
    {"temperature": 1.5, "top_p": 1, "repetition_penalty": 1.2},
    {"temperature": 0.7, "top_k": 5},
]


@pytest.fixture(scope="module", params=["bfloat16", "float32"])
def dtype(request):
    return request.param


def logprobs(reply):
    """Each token and its rivals, with log-probabilities that would show a change in any logit."""
    return [each for piece in reply["logprobs"] for each in piece]


def chat_alone(cluster):
    return cluster.run("chat", {"text": [QUESTION]}, **SEEDED)


def chat_in_a_crowd(cluster):
    others = [
        cluster.open("chat", {"text": [text]}, max_tokens=30, ignore_eos=True, **params)
        for text, params in zip(SENTENCES, NEIGHBOURS, strict=False)
    ]
    return cluster.finish(*others, cluster.open("chat", {"text": [QUESTION]}, **SEEDED))[-1]


def test_a_chat_in_a_batch_in_chunks_from_cached_pages_and_preempted(dtype):
    cluster = cluster_of("chat", guarded=False, thinker=component("thinker", dtype=dtype))
    with threads(1):
        alone = chat_alone(cluster)
    assert len(logprobs(alone)) == SEEDED["max_tokens"]

    with threads(3):
        cached = chat_in_a_crowd(cluster)
    assert cached["usage"][0]["cached_tokens"] > 128
    assert logprobs(cached) == logprobs(alone)

    cramped = component("thinker", dtype=dtype, kv_cache_tokens=288, prefill_tokens=37)
    preempted = chat_in_a_crowd(cluster_of("chat", guarded=False, thinker=cramped))
    assert cramped.engine.cache.preemptions > 0
    assert logprobs(preempted) == logprobs(alone)


def test_pages_that_decoding_wrote_equal_those_of_a_prompt(dtype):
    engine = component("thinker", dtype=dtype).engine
    ids = list(range(1000, 1140))
    extended = engine.extend(None, {"ids": ids[:120]}).run_alone()
    for token in ids[120:]:
        extended = engine.extend(extended.context, {"ids": [token]}).run_alone()
    whole = engine.extend(None, {"ids": ids}).run_alone()
    assert torch.equal(extended.outputs["logits"], whole.outputs["logits"])


@pytest.mark.slow
def test_speech_and_its_transcript_in_a_batch_and_on_other_threads(dtype):
    def alone_and_in_a_crowd(task, nodes, inputs, **params):
        components = {node: component(node, dtype=dtype, max_batch=3) for node in nodes}
        cluster = cluster_of(task, guarded=False, **components)
        with threads(1):
            alone = cluster.run(task, inputs[0], seed=3, **params)
        with threads(3):
            return alone, cluster.finish(
                *(cluster.open(task, each, seed=3, **params) for each in inputs)
            )

    texts = [{"text": [SENTENCES[index]]} for index in (4, 0, 4)]
    alone, crowd = alone_and_in_a_crowd("speak", ["talker", "code2wav"], texts)
    clips = [Audio.join(reply["audio"]) for reply in crowd]
    assert np.array_equal(clips[0].samples, Audio.join(alone["audio"]).samples)

    recordings = [{"audio": [at_16k(clip)]} for clip in clips[:2]]
    alone, crowd = alone_and_in_a_crowd(
        "transcribe", ["listener"], recordings, logprobs=3, hurried=True
    )
    assert len(logprobs(alone)) > 10
    assert logprobs(crowd[0]) == logprobs(alone)


def test_qwen3_omni_in_a_batch_and_in_chunks(omni, dtype):
    def cluster(**settings):
        nodes = {node: {"dtype": dtype} for node in ("audio_encoder", "vision_encoder", "code2wav")}
        writers = {node: {"dtype": dtype, **settings} for node in ("thinker", "talker")}
        return Omni(omni.folder, **nodes, **writers)

    conversations = [CONVERSATIONS[name] for name in ("text", "audio", "image")]
    roomy = cluster()
    with threads(1):
        alone = [
            roomy.ask(each, seed=seed, temperature=1)[0] for seed, each in enumerate(conversations)
        ]
    with threads(3):
        together = cluster(prefill_tokens=23).ask(*conversations, temperature=1)
    for ours, expected in zip(together, alone, strict=True):
        assert (ours["token_ids"], ours["codes"]) == (expected["token_ids"], expected["codes"])
        assert np.array_equal(ours["samples"], expected["samples"])


def test_orpheus_in_a_batch(orpheus, dtype):
    choir = Choir(
        orpheus.folders,
        llm={"dtype": dtype, "max_frames": 4},
        snac={"dtype": dtype, "max_batch": 3},
    )
    with threads(1):
        ((codes, samples),) = choir.say("Hi", temperature=1)
    with threads(3):
        (batched_codes, batched_samples), *_ = choir.say("Hi", *SENTENCES[:2], temperature=1)
    assert batched_codes == codes
    assert np.array_equal(batched_samples, samples)


@pytest.mark.slow
def test_a_spoken_reply_after_a_restart(tmp_path):
    topology = topology_with("voice", tmp_path, PUBLISHED["whisper"], every={"dtype": "bfloat16"})
    request = "converse", {"text": SENTENCES[4]}, SEEDED
    with threads(1):
        (before,) = Stage(topology).ask(request)
    with Pipeline(topology) as restarted:
        after = listed(restarted, *request)
    assert logprobs(after) == logprobs(before)
    assert np.array_equal(Audio.join(after["audio"]).samples, Audio.join(before["audio"]).samples)
