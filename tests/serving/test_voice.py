"""The shipped topologies with their published weights, as users run them."""

import base64
import functools
import itertools
import os
import signal
import subprocess
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest

from streamflow import Audio, Client, Pipeline, RequestError
from tests.helpers import COMMAND, assert_nothing_held, eventually, run_command, running
from tests.models.voice_fixtures import SENTENCES, in_float32

from .caller import RATE, TRANSCRIBED, Caller, audio_of, cough, of_type, sdk_for, text_of

QUESTION = "What is the capital of France?"
STORY = {"text": "Tell me a long story about a lighthouse."}
PHOTO = {"type": "image", "image": b"any"}


@pytest.fixture(scope="module")
def client(voice):
    return Client(voice.url)


@pytest.fixture(scope="module")
def question(speech):
    return Audio.from_pcm16(speech(QUESTION), RATE).to_wav()


def test_a_spoken_question_gets_a_spoken_answer(client, question):
    reply = client.run("converse", {"audio": question}, temperature=0)
    assert reply["transcript"] == QUESTION
    assert "Paris" in reply["text"]
    assert reply["audio"].rate == 24000
    assert "Paris" in client.run("transcribe", {"audio": reply["audio"]})["transcript"]
    assert client.run("converse", {"audio": Audio(np.zeros(16000), 16000)}) == {"transcript": ""}


def test_audio_leaves_while_the_thinker_is_still_writing(client):
    with client.stream("converse", STORY, max_tokens=4000, ignore_eos=True) as response:
        names = (output.name for output in response)
        assert "audio" in names  # which reads no further than the first
        later_text = (name for name in names if name == "text")
        assert len(list(itertools.islice(later_text, 21))) == 21


def test_audio_leaves_before_the_text_has_all_come(client):
    heard = []

    def text():
        yield from ("Here is the fir", "st sentence. An")
        assert eventually(lambda: heard)
        yield "d here is the second."

    for _, audio in client.stream("speak", {"text": text()}, seed=2):
        heard.append(audio)
    whole = client.run(
        "speak", {"text": "Here is the first sentence. And here is the second."}, seed=2
    )["audio"]
    assert Audio.join(heard).to_pcm16() == whole.to_pcm16()


@pytest.mark.slow
def test_a_seeded_request_sounds_the_same_alone_in_a_batch_and_split(client, question, tmp_path):
    def reply(requester, seed):
        return requester.run(
            "converse", {"audio": question}, seed=seed, temperature=1, max_tokens=24
        )["audio"].to_pcm16()

    alone = reply(client, 0)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda seed: reply(client, seed), range(4)))
    assert together[0] == alone
    assert len(set(together)) == 4
    with Pipeline(in_float32("voice_split", tmp_path)) as split:
        assert len({worker["pid"] for worker in split._loop_thread.supervisor.health()}) == 4
        assert reply(split, 0) == alone
        with split.stream("converse", STORY, max_tokens=4000, ignore_eos=True) as cancelled:
            next(output for output in cancelled if output.name == "audio")
        assert_nothing_held(split)


def test_bad_requests_name_their_cause_while_another_carries_on(client):
    expected = client.run("converse", STORY, seed=1, max_tokens=30)["audio"].to_pcm16()
    bystander = client.stream("converse", STORY, seed=1, max_tokens=30)
    for task, inputs, params, param, cause in [
        ("speak", {"text": "   "}, {}, "text", "blank"),
        ("speak", {"text": iter([" ", ""])}, {}, "text", "blank"),
        (
            "converse",
            {"text": "Hi"},
            {"voice": "hal"},
            "voice",
            "no voice 'hal'. Choose from: en_US-ljspeech-medium",
        ),
        ("converse", {"audio": b"RIFF and then nothing"}, {}, "audio", "not an audio file"),
        ("converse", {}, {}, None, "Give the input 'messages', 'text' or 'audio'"),
        ("chat", {"text": "word " * 9000}, {}, "messages", "context of 8192 tokens"),
        (
            "chat",
            {"messages": [{"role": "cat", "content": "Hi"}]},
            {},
            "messages[0].role",
            "no role 'cat'",
        ),
        (
            "chat",
            {"messages": [{"role": "user", "content": [PHOTO]}]},
            {},
            "messages[0].content[0]",
            "no image",
        ),
    ]:
        with pytest.raises(RequestError, match=cause) as caught:
            client.run(task, inputs, **params)
        assert caught.value.param == param
    assert bystander.collect()["audio"].to_pcm16() == expected


def test_the_openai_client(voice, client):
    with openai.OpenAI(base_url=f"{voice.url}/v1", api_key="none") as sdk:
        request = {"model": "tts-1", "input": QUESTION, "extra_body": {"seed": 1}}
        pcm = sdk.audio.speech.create(**request, voice="alloy", response_format="pcm").read()
        wav = Audio.read(
            sdk.audio.speech.create(**request, voice={"id": "nova"}, response_format="wav").read()
        )
        assert (wav.rate, wav.to_pcm16()) == (24000, pcm)
        assert pcm == client.run("speak", {"text": QUESTION}, seed=1)["audio"].to_pcm16()
        for changes, param in [
            ({"voice": "hal"}, "voice"),
            ({"speed": 9}, "speed"),
            ({"input": "?!"}, "input"),
        ]:
            with pytest.raises(openai.BadRequestError) as caught:
                sdk.audio.speech.create(**request | {"voice": "alloy"} | changes)
            assert caught.value.param == param


def test_chat_completions_hear_speak_and_remember(voice, client, question):
    recording = {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(question).decode(), "format": "wav"},
    }
    messages = [{"role": "user", "content": [recording]}]
    with openai.OpenAI(base_url=f"{voice.url}/v1", api_key="none") as sdk:
        create = functools.partial(
            sdk.chat.completions.create, model="gpt-audio", temperature=0, max_tokens=16
        )
        aloud = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "mp3"}}
        spoken = create(messages=messages, **aloud).choices[0].message.audio
        assert "Paris" in spoken.transcript
        assert (
            "Paris"
            in client.run("transcribe", {"audio": base64.b64decode(spoken.data)})["transcript"]
        )

        messages.append({"role": "assistant", "audio": {"id": spoken.id}})
        messages.append({"role": "user", "content": "Which city did you just name?"})
        assert "Paris" in "".join(
            chunk.choices[0].delta.content or "" for chunk in create(messages=messages, stream=True)
        )


def test_a_realtime_conversation_hears_answers_and_reuses_its_history(voice, client, speech):
    options = {
        "temperature": 0,
        "max_output_tokens": 24,
        "audio": {"input": {"transcription": {"model": "any"}}},
    }
    with Caller(voice, instructions="Answer in one short sentence.", **options) as caller:
        caller.say(speech(QUESTION))
        first = caller.until("response.done")
        assert of_type(first, TRANSCRIBED)[0]["transcript"] == QUESTION
        assert "Paris" in text_of(first[-1])
        assert (
            "Paris"
            in client.run("transcribe", {"audio": Audio.from_pcm16(audio_of(first), RATE)})[
                "transcript"
            ]
        )

        caller.say(cough())
        assert not caller.sync()
        caller.say(speech("Which city did you just name?"))
        second = caller.expect("response.done")
        assert "Paris" in text_of(second)
        usage = second["response"]["usage"]
        assert (
            usage["input_token_details"]["cached_tokens"]
            > first[-1]["response"]["usage"]["total_tokens"] - 16
        )


def test_what_is_left_of_a_cut_answer_is_what_whisper_hears_before_the_cut(voice, client):
    text = " ".join(SENTENCES[:2])
    with Caller(voice, temperature=0) as caller:
        events = caller.ask(f"Repeat this exactly: {text}", max_output_tokens=40)
        audio = audio_of(events)
        item_id = events[-1]["response"]["output"][0]["id"]
        half = len(audio) // 4
        caller.send(
            "conversation.item.truncate",
            item_id=item_id,
            content_index=0,
            audio_end_ms=half * 1000 // RATE,
        )
        kept = text_of(caller.retrieve(item_id))
    heard = client.run("transcribe", {"audio": Audio.from_pcm16(audio[: 2 * half], RATE)})[
        "transcript"
    ]
    assert text_of(events[-1]).startswith(kept) and len(kept.split()) > 2
    assert len(kept.split()) == pytest.approx(len(heard.split()), abs=2)


def test_numbers_abbreviations_and_markdown_are_read_as_a_person_would(client):
    def said(text):
        return client.run("speak", {"text": text}, seed=1)["audio"].to_pcm16()

    assert said("## **Dr. Lee** paid $3.50 for `2 kg`.") == said(
        "Doctor Lee paid 3 dollars and 50 cents for 2 kilograms."
    )


def test_chat_has_stop_strings_and_logprobs(voice):
    with sdk_for(voice) as sdk:
        messages = [{"role": "user", "content": QUESTION}]
        create = functools.partial(
            sdk.chat.completions.create, model="any", messages=messages, temperature=0
        )
        whole = create(stop=["nce is", "zebra"], logprobs=True, top_logprobs=2)
        (choice,) = type(whole).model_validate(whole.to_dict()).choices
        assert (choice.message.content, choice.finish_reason) == ("The capital of Fra", "stop")
        chunks = [chunk.choices[0] for chunk in create(max_tokens=5, logprobs=True, stream=True)]
        scored = [each for chunk in chunks for each in chunk.logprobs.content]
        assert "".join(each.token for each in scored) == "".join(
            chunk.delta.content or "" for chunk in chunks
        )
        assert [each.logprob for each in choice.logprobs.content[:3]] == pytest.approx(
            [each.logprob for each in scored[:3]], abs=1e-4
        )
        assert all(len(each.top_logprobs) == 2 for each in choice.logprobs.content)


def test_say_and_talk_use_a_server(voice, client, question, tmp_path):
    said = run_command(
        "say", "-", "--url", voice.url, "--seed", 1, "--out", tmp_path / "q.wav", input=QUESTION
    )
    assert all(figure in said.stderr for figure in ("first audio", "buffer", "real-time factor"))
    expected = client.run("speak", {"text": QUESTION}, seed=1)["audio"]
    assert Audio.read(tmp_path / "q.wav").to_pcm16() == expected.to_pcm16()

    (tmp_path / "q.wav").write_bytes(question)
    talked = run_command(
        "talk", "--in", tmp_path / "q.wav", "--url", voice.url, "--out", tmp_path / "a.wav"
    )
    assert talked.stdout.startswith(f"You: {QUESTION}\nReply: ")
    with wave.open(str(tmp_path / "a.wav")) as answer:
        assert (
            answer.getframerate()
            == 24000
            < 2 * answer.getnframes()
            == (tmp_path / "a.wav").stat().st_size - 44
        )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["say", " "], "blank"),
        (["say", "Hi", "--out", "no/such/folder.wav"], "its folder does not exist"),
        (["talk", "--in", "absent.wav"], "Cannot read absent.wav"),
        (["talk", "--in", "pyproject.toml"], "pyproject.toml is damaged, or is not an audio file"),
    ],
)
def test_commands_refuse_bad_input_before_starting_anything(arguments, cause):
    result = run_command(*arguments)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert cause in result.stderr


@pytest.mark.slow
def test_ctrl_c_ends_say_and_its_workers(tmp_path):
    command = [*COMMAND, "say", "-", "--out", tmp_path / "x.wav"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A background job inherits it ignored.
    pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, start_new_session=True, **pipes) as say:
        assert any("Ready" in line for line in say.stderr)
        (worker,) = psutil.Process(say.pid).children()
        os.killpg(say.pid, signal.SIGINT)
        assert say.wait(30) == 130
        assert "Traceback" not in say.stderr.read()
    assert not running(worker.pid)
