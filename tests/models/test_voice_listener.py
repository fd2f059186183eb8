"""The Listener against transformers, on speech from our own Talker."""

import jiwer
import pytest
import torch
import transformers

from streamflow import Audio, RequestError

from .voice_fixtures import SENTENCES, at_16k, cluster_of, component, fetch

WORDS = jiwer.Compose(
    [jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.Strip(), jiwer.ReduceToListOfListOfWords()]
)


def word_errors(said, heard):
    return jiwer.wer(said, heard, reference_transform=WORDS, hypothesis_transform=WORDS)


@pytest.fixture(scope="module")
def clips():
    cluster = cluster_of("speak", guarded=False, talker=component("talker"), code2wav=component("code2wav"))
    replies = [cluster.run("speak", {"text": [text]}, seed=seed) for seed, text in enumerate(SENTENCES)]
    return [at_16k(Audio.join(reply["audio"])) for reply in replies]


@pytest.fixture(scope="module")
def listener():
    return component("listener")


class Reference:
    def __init__(self, location=None):
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(fetch("whisper", location))
        self.processor = transformers.WhisperProcessor.from_pretrained(fetch("whisper", location))

    def tokens(self, clip, **options):
        features = self.processor(clip.numpy(), sampling_rate=16000, return_tensors="pt").input_features
        ids = self.model.generate(features, **options)[0].tolist()
        return [token for token in ids if token not in self.processor.tokenizer.all_special_ids]

    def text(self, clip):
        return self.processor.decode(self.tokens(clip))


@pytest.fixture(scope="module")
def reference():
    return Reference()


def tokens_of(cluster, clips, **params):
    listener, tokens = cluster.components["listener"], {}
    listener.spell = lambda call, words, limit: (tokens.setdefault(call.params.seed, words) and "", [], False)
    try:
        cluster.finish(
            *(cluster.open("transcribe", {"audio": [clip]}, seed=n, **params) for n, clip in enumerate(clips))
        )
    finally:
        del listener.spell
    return [[token for token, _ in tokens[n]] for n in range(len(clips))]


def test_greedy_tokens_alone_batched_and_preempted(clips, listener, reference):
    expected = [reference.tokens(clip) for clip in clips[:3]]
    cluster = cluster_of("transcribe", guarded=False, listener=listener)
    assert [tokens_of(cluster, [clip])[0] for clip in clips[:3]] == expected
    assert tokens_of(cluster_of("transcribe", listener=component("listener", max_batch=3)), clips[:3]) == expected

    cramped = component("listener", kv_cache_tokens=3040, max_batch=3)  # two passages fit, until their texts grow
    cluster = cluster_of("transcribe", listener=cramped)
    assert tokens_of(cluster, clips[:3], language="en") == expected
    assert cramped.decoder.cache.preemptions > 0
    assert cluster.held() == {}


def test_another_size_and_a_given_language(clips):
    cluster = cluster_of("transcribe", listener=component("listener", "openai/whisper-tiny"))
    reference = Reference("openai/whisper-tiny")
    assert tokens_of(cluster, clips[:1]) == [reference.tokens(clips[0])]
    assert tokens_of(cluster, clips[:1], language="de") == [reference.tokens(clips[0], language="de")]
    with pytest.raises(RequestError, match="no language 'klingon'"):
        cluster.run("transcribe", {"audio": clips[:1]}, language="klingon")


def test_a_prompt_steers_the_spelling_as_in_transformers(clips, listener, reference):
    prompt = "all in lower case with no punctuation"
    expected = reference.tokens(clips[2], prompt_ids=reference.processor.get_prompt_ids(prompt, return_tensors="pt"))
    cluster = cluster_of("transcribe", guarded=False, listener=listener)
    assert tokens_of(cluster, clips[2:3], prompt=prompt) == [expected] != tokens_of(cluster, clips[2:3])


def test_whisper_in_transformers_understands_our_speech(clips, reference):
    assert word_errors(SENTENCES, [reference.text(clip) for clip in clips]) <= 0.06


def heard_in_a_hurry(listener, clips):
    cluster = cluster_of("transcribe", guarded=False, listener=listener)
    return [cluster.run("transcribe", {"audio": [clip]}, hurried=True)["transcript"][0] for clip in clips]


def test_the_short_window_of_a_conversation_hears_as_well(clips, listener):
    assert word_errors(SENTENCES, heard_in_a_hurry(listener, clips)) <= 0.06


def test_a_short_window_that_makes_whisper_loop_is_retried_in_full(clips):
    listener, windows = component("listener", "openai/whisper-tiny", shortest_window_seconds=5), []
    encode = listener.encoder.forward
    listener.encoder.forward = lambda mel: windows.append(mel.shape[1] // 100) or encode(mel)
    heard = heard_in_a_hurry(listener, clips)
    assert 30 in windows
    assert word_errors(SENTENCES, heard) <= 0.1


def test_audio_longer_than_the_window_and_silence(clips, listener):
    cluster = cluster_of("transcribe", guarded=False, listener=listener)
    assert sum(map(len, clips)) > 30 * 16000
    assert word_errors(" ".join(SENTENCES), cluster.run("transcribe", {"audio": clips})["transcript"][0]) <= 0.06
    assert cluster.run("transcribe", {"audio": [torch.zeros(16000)]}) == {"transcript": [""]}
    assert cluster.held() == {}


def test_steps_are_device_neutral():
    encoded, _, decoded = (job.run_alone() for job in component("listener", "openai/whisper-tiny", "meta").warm_up())
    assert encoded.is_meta
    assert decoded.outputs["token"].is_meta
