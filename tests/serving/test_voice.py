"""The shipped topologies with their published weights, as users run them."""

import base64
import functools
import os
import signal
import subprocess
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import psutil
import pytest
import yaml

from streamflow import Audio, Client, Pipeline, RequestError
from tests.helpers import COMMAND, ROOT, Server, assert_nothing_held, eventually, run_command, running

QUESTION = "What is the capital of France?"
STORY = {"text": "Tell me a long story about a lighthouse."}
PHOTO = {"type": "image", "image": b"any"}


def in_float32(name, folder):
    """What it runs in anyway, unless the CPU has bfloat16, whose rounding can depend on the batch."""
    topology = yaml.safe_load((ROOT / f"topologies/{name}.yaml").read_text())
    for node in ("listener", "thinker", "code2wav"):
        topology["nodes"].setdefault(node, {})["dtype"] = "float32"
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(topology))
    return path


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(in_float32("voice", tmp_path_factory.mktemp("topology"))) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return Client(server.url)


@pytest.fixture(scope="module")
def question(client):
    return client.run("speak", {"text": QUESTION}, seed=1)["audio"].to_wav()


def test_a_spoken_question_gets_a_spoken_answer(client, question):
    reply = client.run("converse", {"audio": question}, temperature=0)
    assert reply["transcript"] == QUESTION
    assert "Paris" in reply["text"]
    assert reply["audio"].rate == 24000
    assert "Paris" in client.run("transcribe", {"audio": reply["audio"]})["transcript"]
    assert client.run("converse", {"audio": Audio(np.zeros(16000), 16000)}) == {"transcript": ""}


def test_audio_leaves_while_the_thinker_is_still_writing(client):
    names = [name for name, _ in client.stream("converse", STORY, max_tokens=60, ignore_eos=True, seed=1)]
    assert names[names.index("audio") :].count("text") > 20


def test_audio_leaves_before_the_text_has_all_come(client):
    heard = []

    def text():
        yield from ("Here is the fir", "st sentence. An")
        assert eventually(lambda: heard)
        yield "d here is the second."

    for _, audio in client.stream("speak", {"text": text()}, seed=2):
        heard.append(audio)
    whole = client.run("speak", {"text": "Here is the first sentence. And here is the second."}, seed=2)["audio"]
    assert Audio.join(heard).to_pcm16() == whole.to_pcm16()


def test_a_seeded_request_sounds_the_same_alone_in_a_batch_and_split(client, question, tmp_path):
    def reply(requester, seed):
        return requester.run("converse", {"audio": question}, seed=seed, temperature=1, max_tokens=24)[
            "audio"
        ].to_pcm16()

    alone = reply(client, 0)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda seed: reply(client, seed), range(4)))
    assert together[0] == alone
    assert len(set(together)) == 4
    with Pipeline(in_float32("voice_split", tmp_path)) as split:
        assert len({worker["pid"] for worker in split._runner.supervisor.health()}) == 4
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
        ("converse", {"text": "Hi"}, {"voice": "hal"}, "voice", "no voice 'hal'. Choose from: en_US-ljspeech-medium"),
        ("converse", {"audio": b"RIFF and then nothing"}, {}, "audio", "not an audio file"),
        ("converse", {}, {}, None, "Give the input 'messages', 'text' or 'audio'"),
        ("chat", {"text": "word " * 9000}, {}, "messages", "context of 8192 tokens"),
        ("chat", {"messages": [{"role": "cat", "content": "Hi"}]}, {}, "messages[0].role", "no role 'cat'"),
        ("chat", {"messages": [{"role": "user", "content": [PHOTO]}]}, {}, "messages[0].content[0]", "no image"),
    ]:
        with pytest.raises(RequestError, match=cause) as caught:
            client.run(task, inputs, **params)
        assert caught.value.param == param
    assert bystander.collect()["audio"].to_pcm16() == expected


def test_the_openai_client(server, client):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as sdk:
        request = {"model": "tts-1", "input": QUESTION, "extra_body": {"seed": 1}}
        pcm = sdk.audio.speech.create(**request, voice="alloy", response_format="pcm").read()
        wav = Audio.read(sdk.audio.speech.create(**request, voice={"id": "nova"}, response_format="wav").read())
        assert (wav.rate, wav.to_pcm16()) == (24000, pcm)
        assert pcm == client.run("speak", {"text": QUESTION}, seed=1)["audio"].to_pcm16()
        for changes, param in [({"voice": "hal"}, "voice"), ({"speed": 9}, "speed"), ({"input": "?!"}, "input")]:
            with pytest.raises(openai.BadRequestError) as caught:
                sdk.audio.speech.create(**request | {"voice": "alloy"} | changes)
            assert caught.value.param == param


def test_chat_completions_hear_speak_and_remember(server, client, question):
    recording = {"type": "input_audio", "input_audio": {"data": base64.b64encode(question).decode(), "format": "wav"}}
    messages = [{"role": "user", "content": [recording]}]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as sdk:
        create = functools.partial(sdk.chat.completions.create, model="gpt-audio", temperature=0, max_tokens=16)
        aloud = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "mp3"}}
        spoken = create(messages=messages, **aloud).choices[0].message.audio
        assert "Paris" in spoken.transcript
        assert "Paris" in client.run("transcribe", {"audio": base64.b64decode(spoken.data)})["transcript"]

        messages.append({"role": "assistant", "audio": {"id": spoken.id}})
        messages.append({"role": "user", "content": "Which city did you just name?"})
        assert "Paris" in "".join(
            chunk.choices[0].delta.content or "" for chunk in create(messages=messages, stream=True)
        )


def test_say_and_talk_use_a_server(server, tmp_path):
    said = run_command("say", "-", "--url", server.url, "--seed", 1, "--out", tmp_path / "q.wav", input=QUESTION)
    assert all(figure in said.stderr for figure in ("first audio", "buffer", "real-time factor"))
    talked = run_command("talk", "--in", tmp_path / "q.wav", "--url", server.url, "--out", tmp_path / "a.wav")
    assert talked.stdout.startswith(f"You: {QUESTION}\nReply: ")
    with wave.open(str(tmp_path / "a.wav")) as answer:
        assert answer.getframerate() == 24000 < 2 * answer.getnframes() == (tmp_path / "a.wav").stat().st_size - 44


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


def test_ctrl_c_ends_say_and_its_workers(tmp_path):
    command = [*COMMAND, "say", "-", "--out", tmp_path / "x.wav"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as say:
        assert any("Ready" in line for line in say.stderr)
        (worker,) = psutil.Process(say.pid).children()
        os.killpg(say.pid, signal.SIGINT)
        assert say.wait(30) == 130
        assert "Traceback" not in say.stderr.read()
    assert not running(worker.pid)
