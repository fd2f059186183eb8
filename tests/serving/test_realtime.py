"""The Realtime protocol, on the clerk. `Caller` holds every event to the SDK's types."""

import base64
import itertools
import json
import random
import time
import warnings

import httpx
import numpy as np
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from streamflow import Audio
from tests.helpers import eventually
from tests.released import each_version

from .caller import RATE, TRANSCRIBED, Caller, audio_of, of_type, pitch, silence, text_of, user_text
from .clerk import ANSWER, CALLS, CONTEXT_WORDS, SECONDS_PER_WORD

QUESTION = "What is the capital of France?"
MANUAL = {"input": {"turn_detection": None, "transcription": {"model": "whisper-1"}}}
TOOLS = [
    {
        "type": "function",
        "name": "look_up",
        "description": "The weather.",
        "parameters": {"type": "object"},
    }
]
READ = {"conversation": "none", "instructions": "Read the user's message aloud, verbatim."}


def kinds(events):
    return [kind for kind, _ in itertools.groupby(event["type"] for event in events)]


def recital(caller):
    return text_of(caller.ask("recite", output_modalities=["text"])[-1]).split(" | ")


def test_a_spoken_turn_has_its_events_in_order(office, speech):
    with Caller(
        office, audio={"input": {"transcription": {"prompt": "Hello"}}}, instructions="Be kind."
    ) as caller:
        caller.say(speech(QUESTION))
        events = caller.until("response.done")
        assert recital(caller) == ["system: Be kind.", "user: Hello", f"assistant: {ANSWER}"]
    assert kinds(
        each for each in events if "delta" not in each and each["type"] != TRANSCRIBED
    ) == [
        *(
            f"input_audio_buffer.{what}"
            for what in ("speech_started", "speech_stopped", "committed")
        ),
        *("conversation.item.added", "conversation.item.done"),
        *(
            "response.created",
            "response.output_item.added",
            "conversation.item.added",
            "response.content_part.added",
        ),
        *(
            "response.output_audio.done",
            "response.output_audio_transcript.done",
            "response.content_part.done",
        ),
        *("response.output_item.done", "conversation.item.done", "response.done"),
    ]
    started, stopped, committed, added, *_ = events
    (transcribed,) = of_type(events, TRANSCRIBED)
    assert {each["item_id"] for each in (started, stopped, committed, transcribed)} == {
        added["item"]["id"]
    }
    assert started["audio_start_ms"] == pytest.approx(0, abs=150)
    assert stopped["audio_end_ms"] == pytest.approx(300 + len(speech(QUESTION)) / 48 + 500, abs=250)
    assert (
        "".join(each["delta"] for each in of_type(events, "response.output_audio_transcript.delta"))
        == ANSWER
    )
    assert (len(audio_of(events)), pitch(Audio.from_pcm16(audio_of(events), RATE))) == (
        2 * 5 * RATE,
        440,
    )
    assert events[-1]["response"]["usage"]["output_tokens"] == 20
    assert len({each["event_id"] for each in events}) == len(events)


def test_the_turns_do_not_depend_on_how_the_audio_is_split(office, speech):
    audio = (
        silence(0.5)
        + speech(QUESTION)
        + silence(0.9)
        + speech("And what about Spain?")
        + silence(0.7)
    )

    def turns(sizes):
        with Caller(office, query={"intent": "transcription"}) as caller:
            start = 0
            while start < len(audio):
                caller.append(audio[start : (start := start + next(sizes))], len(audio))
            caller.until(TRANSCRIBED), caller.until(TRANSCRIBED)
        times = [each.get("audio_start_ms", each.get("audio_end_ms")) for each in caller.events]
        return [time for time in times if time is not None], [
            e["transcript"] for e in of_type(caller.events, TRANSCRIBED)
        ]

    whole = turns(itertools.repeat(len(audio)))
    rng = random.Random(0)
    assert (len(whole[0]), len(set(whole[1]))) == (4, 2)
    assert turns(itertools.repeat(960)) == whole
    assert turns(rng.choice([1, 3, 701, 1536, 50_001]) for _ in itertools.count()) == whole


def test_early_repeated_and_empty_events_leave_the_connection_usable(office, speech):
    with Caller(office, audio=MANUAL) as caller:
        assert (
            caller.refused("input_audio_buffer.commit")["code"] == "input_audio_buffer_commit_empty"
        )
        assert caller.refused("response.cancel")["code"] == "response_cancel_not_active"
        assert (
            caller.refused("conversation.item.retrieve", item_id="x")["code"]
            == "item_retrieve_invalid_item_id"
        )
        caller.append(speech("No."))
        caller.send("input_audio_buffer.clear")
        assert kinds(caller.sync()) == ["input_audio_buffer.cleared"]
        caller.say(speech(QUESTION))
        caller.send("input_audio_buffer.commit")
        heard = caller.expect(TRANSCRIBED)
        assert (
            caller.refused("input_audio_buffer.commit")["code"] == "input_audio_buffer_commit_empty"
        )
        assert not of_type(caller.events, "response.created")
        (content,) = caller.retrieve(heard["item_id"])["item"]["content"]
        assert base64.b64decode(content["audio"]) == silence(0.3) + speech(QUESTION) + silence(0.8)

        caller.send("conversation.item.create", item=user_text("ramble"))
        caller.send("response.create")
        assert (
            caller.refused("response.create")["code"] == "conversation_already_has_active_response"
        )
        caller.send("response.cancel")
        assert (
            caller.expect("response.done")["response"]["status_details"]["reason"]
            == "client_cancelled"
        )
        assert caller.refused("response.cancel")["code"] == "response_cancel_not_active"
        assert text_of(caller.ask("Hi")[-1]) == ANSWER


def test_committed_silence_has_an_empty_transcript_and_no_reply(office):
    with Caller(office, audio=MANUAL) as caller:
        caller.append(silence(1))
        caller.send("input_audio_buffer.commit")
        assert caller.expect(TRANSCRIBED)["transcript"] == ""
        caller.send("response.create")
        assert caller.expect("response.done")["response"]["output"] == []
    assert office.prompts() == []


@pytest.mark.parametrize("law", ["u", "a"])
def test_g711_in_both_directions(office, speech, law):
    with warnings.catch_warnings(action="ignore"):
        audioop = pytest.importorskip("audioop")
    encode = getattr(audioop, f"lin2{law}law")
    decode = getattr(audioop, f"{law}law2lin")
    telephone = {"format": {"type": f"audio/pcm{law}"}}
    said = encode(
        audioop.ratecv(silence(0.3) + speech(QUESTION) + silence(0.8), 2, 1, RATE, 8000, None)[0], 2
    )
    with Caller(office, audio={"input": telephone, "output": telephone}) as caller:
        caller.append(said, 160)
        events = caller.until("response.done")
        (content,) = caller.retrieve(events[0]["item_id"])["item"]["content"]
    kept = decode(base64.b64decode(content["audio"]), 2)
    assert len(kept) > len(speech(QUESTION)) / 3 and kept in decode(said, 2)
    heard = Audio.from_pcm16(decode(audio_of(events), 2), 8000)
    assert (heard.seconds, pitch(heard)) == (5, 440)
    assert heard.samples.std() == pytest.approx(0.354, abs=0.01)


def test_a_responses_own_settings_last_only_for_it(office):
    with Caller(office) as caller:
        events = caller.ask(
            "Hi", audio={"output": {"voice": "low", "speed": 1.25}}, max_output_tokens=8
        )
        heard = Audio.from_pcm16(audio_of(events), RATE)
        assert (heard.seconds, pitch(heard)) == (pytest.approx(2 / 1.25, abs=0.03), 220)
        assert events[-1]["response"]["status_details"] == {
            "type": "incomplete",
            "reason": "max_output_tokens",
        }
        written = caller.ask("Hi", output_modalities=["text"])
        assert (of_type(written, "response.output_text.done")[0]["text"], audio_of(written)) == (
            ANSWER,
            b"",
        )
        assert pitch(Audio.from_pcm16(audio_of(caller.ask("Hi")), RATE)) == 440


def test_an_update_is_a_merge(office):
    with Caller(
        office, instructions="Be kind.", audio={"input": {"turn_detection": {"threshold": 0.7}}}
    ) as caller:
        session = caller.update(
            audio={"input": {"turn_detection": {"silence_duration_ms": 200}}}, novelty=1
        )
        detection = session["audio"]["input"]["turn_detection"]
        assert (
            session["instructions"],
            detection["threshold"],
            detection["silence_duration_ms"],
        ) == (
            "Be kind.",
            0.7,
            200,
        )
        session = caller.update(instructions="", audio={"input": {"turn_detection": None}})
        assert (session["instructions"], session["audio"]["input"]["turn_detection"]) == ("", None)


def update(**session):
    return "session.update", {"session": session}


def create(**changes):
    return "conversation.item.create", {"item": user_text("Hi") | changes}


def test_a_bad_event_names_its_field_and_changes_nothing(office):
    with Caller(office) as caller:
        for (kind, fields), param, cause in [
            (("response.creat", {}), "type", "Did you mean 'response.create'"),
            (
                update(instructions="x", audio={"output": {"voice": "hal"}}),
                "session.audio.output.voice",
                "no voice",
            ),
            (
                update(audio={"output": {"speed": 3}}),
                "session.audio.output.speed",
                "less than or equal to 1.5",
            ),
            (
                update(audio={"input": {"format": {"rate": 16000}}}),
                "session.audio.input.format.rate",
                "24000",
            ),
            (
                update(max_output_tokens=0),
                "session.max_output_tokens",
                "greater than or equal to 1",
            ),
            (update(modalities=["text"]), "session.modalities", "beta protocol"),
            (update(prompt={"id": "stored"}), "session.prompt", "not supported"),
            (update(tools=[{"type": "mcp"}]), "session.tools", "Only the type 'function'"),
            (
                update(tools=TOOLS, tool_choice={"type": "function", "name": "x"}),
                "session.tool_choice",
                "not among",
            ),
            (("input_audio_buffer.append", {"audio": "?"}), "audio", "not valid base64"),
            (
                ("input_audio_buffer.append", {"audio": "A" * (20 * 2**20 + 4)}),
                "audio",
                "limit of 15 MiB",
            ),
            (create(role="cat"), "item.role", "'user'"),
            (
                create(content=[{"type": "input_image", "image_url": "file:///a"}]),
                "item.content.0",
                "not fetched",
            ),
            (
                ("conversation.item.truncate", {"item_id": "x", "audio_end_ms": -1}),
                "audio_end_ms",
                "greater",
            ),
        ]:
            error = caller.refused(kind, **fields)
            assert (error["type"], error["param"]) == ("invalid_request_error", param)
            assert cause in error["message"]
        for text in ("{", "[]", "[" * 5000, json.dumps({"type": []})):
            caller.send_raw(text)
            assert caller.expect("error")["error"]["type"] == "invalid_request_error"
        assert caller.update() == caller.events[0]["session"]
        caller.ask("Hi")
        assert recital(caller) == ["user: Hi", f"assistant: {ANSWER}"]


def test_items_keep_their_ids_and_places(office):
    with Caller(office) as caller:
        picture = {"type": "input_image", "image_url": "data:image/png;base64,AAEC"}
        reply = {"role": "assistant", "content": [{"type": "output_text", "text": "B"}]}
        caller.send("conversation.item.create", item=user_text("A") | {"id": "a"})
        caller.send(
            "conversation.item.create", item=user_text("C") | {"id": "c", "role": "assistant"}
        )
        caller.send("conversation.item.create", item=user_text("") | reply, previous_item_id="a")
        caller.send(
            "conversation.item.create",
            item=user_text("") | {"content": [picture]},
            previous_item_id="a",
        )
        caller.send(
            "conversation.item.create",
            item=user_text("S") | {"role": "system"},
            previous_item_id="root",
        )
        assert (
            "already"
            in caller.refused("conversation.item.create", item=user_text("A") | {"id": "a"})[
                "message"
            ]
        )
        caller.send("conversation.item.delete", item_id="c")
        assert caller.expect("conversation.item.deleted")["item_id"] == "c"
        assert recital(caller) == ["system: S", "user: A image 000102", "assistant: B"]


def test_function_calls(office):
    with Caller(office, tools=TOOLS) as caller:
        events = caller.ask("dial")
        message, *calls = events[-1]["response"]["output"]
        assert message["content"][0]["transcript"] == "Checking."
        assert [{key: call[key] for key in ("name", "arguments")} for call in calls] == CALLS
        for call in calls:
            own = [
                each
                for each in events
                if call["id"] in (each.get("item_id"), each.get("item", {}).get("id"))
            ]
            assert kinds(own) == [
                *("response.output_item.added", "conversation.item.added"),
                *(
                    "response.function_call_arguments.delta",
                    "response.function_call_arguments.done",
                ),
                *("response.output_item.done", "conversation.item.done"),
            ]
            assert (own[3]["call_id"], own[3]["arguments"]) == (call["call_id"], call["arguments"])
            result = {"type": "function_call_output", "call_id": call["call_id"], "output": "sunny"}
            caller.send("conversation.item.create", item=result)
        assert recital(caller)[1:] == [
            "assistant: Checking. calls look_up calls look_up",
            *["tool: sunny"] * 2,
        ]
        assert len(caller.ask("dial", parallel_tool_calls=False)[-1]["response"]["output"]) == 2
        assert len(caller.ask("dial", tool_choice="none")[-1]["response"]["output"]) == 1


def test_out_of_band_speech_runs_in_parallel_and_stays_out_of_the_conversation(office):
    with Caller(office) as caller:
        caller.send(
            "response.create", response={"conversation": "none", "input": [user_text("ramble")]}
        )
        endless = caller.expect("response.created")["response"]["id"]
        for words in range(1, 8):
            own = {"input": [user_text("la " * words)], "metadata": {"context_id": str(words)}}
            caller.send("response.create", response=READ | own)
        done = [caller.expect("response.done")["response"] for _ in range(7)]
        created = {
            each["response"]["id"]: each["response"]
            for each in of_type(caller.events, "response.created")
        }
        for response in done:
            heard = audio_of(
                each for each in caller.events if each.get("response_id") == response["id"]
            )
            assert (
                len(heard)
                == int(created[response["id"]]["metadata"]["context_id"])
                * SECONDS_PER_WORD
                * 2
                * RATE
            )
        caller.send("response.cancel", response_id=endless)
        assert caller.expect("response.done")["response"]["id"] == endless
        assert not of_type(caller.events, "conversation.item.added")


def test_a_transcription_session_gives_no_responses_and_reports_a_failure(office, speech):
    with Caller(
        office,
        query={"intent": "transcription"},
        audio={"input": {"transcription": {"prompt": "fail"}}},
    ) as caller:
        assert "no responses" in caller.refused("response.create")["message"]
        caller.say(speech(QUESTION))
        assert (
            "hard of hearing"
            in caller.expect(TRANSCRIBED.replace("completed", "failed"))["error"]["message"]
        )
        caller.update(audio={"input": {"transcription": {"prompt": "Hello"}}})
        caller.say(speech(QUESTION))
        *_, delta, completed = caller.until(TRANSCRIBED)
        assert delta["delta"] == completed["transcript"] == "Hello"
        assert not caller.sync()


def test_a_long_conversation_forgets_its_oldest_turns_and_keeps_its_instructions(office):
    with Caller(office, instructions="Be kind.", output_modalities=["text"]) as caller:
        for number in range(30):
            assert text_of(caller.ask(f"Turn{number}")[-1]) == ANSWER
        system, first, *_, last, _ = prompt = recital(caller)
        assert (system, first[:10], last) == ("system: Be kind.", "user: Turn", "user: Turn29")
        assert CONTEXT_WORDS / 4 < len(" ".join(prompt).split()) < CONTEXT_WORDS
        failed = caller.ask("long " * CONTEXT_WORDS)[-1]["response"]
        assert (failed["status"], failed["status_details"]["error"]["code"]) == (
            "failed",
            "context_length_exceeded",
        )
        assert text_of(caller.ask("Hi")[-1]) == ANSWER
        caller.update(truncation="disabled")
        assert "failed" in [caller.ask("Hi")[-1]["response"]["status"] for _ in range(10)]


def rehearsals_after(office, caller, text):
    """The prompt of the reply to `text`, and those that were then read ahead, if the conversation
    is long.
    """
    assert text_of(caller.ask(text)[-1]) == ANSWER
    prompts = office.prompts()
    (asked,) = [lines for lines in prompts if lines[-1] == f"user: {text}"]
    if len(" ".join(asked).split()) > CONTEXT_WORDS / 4:
        assert eventually(lambda: prompts.extend(office.prompts()) or prompts[-1][-1] == "user: .")
    return asked, prompts[prompts.index(asked) + 1 :]


@pytest.mark.parametrize("modality", ["text", "audio"])
def test_a_trimmed_history_has_been_read_before_a_turn_needs_it(office, modality):
    read = []
    oldest = set()
    with Caller(office, output_modalities=[modality]) as caller:
        for number in range(12):
            asked, rehearsed = rehearsals_after(office, caller, f"Turn{number}")
            # All but the last answer and the new question would be in a prefix cache.
            assert len(asked) < 3 or any(lines[: len(asked) - 2] == asked[:-2] for lines in read)
            read += [asked, *rehearsed]
            oldest.add(asked[0])
    assert len(oldest) > 1


def test_a_turn_keeps_the_long_history_until_the_short_one_has_been_read(office):
    with Caller(office, instructions="Read slowly.", output_modalities=["text"]) as caller:
        turns = [rehearsals_after(office, caller, f"Turn{number}") for number in range(8)]
    assert turns[5][1][-1][1] != "user: Turn0"
    assert turns[6][0][1] == "user: Turn0"
    # When it no longer fits, the reply takes up the history that was being read.
    assert turns[7][0][1] == turns[6][1][-1][1] != "user: Turn0"


def test_a_response_that_fails_says_so_and_its_neighbours_finish(office):
    with Caller(office) as caller, Caller(office) as neighbour:
        neighbour.send("conversation.item.create", item=user_text("Hi"))
        neighbour.send("response.create")
        response = caller.ask("fail")[-1]["response"]
        assert response["status"] == "failed"
        assert (
            "horn.sound failed: ValueError: a sore throat"
            in response["status_details"]["error"]["message"]
        )
        assert text_of(neighbour.expect("response.done")) == text_of(caller.ask("Hi")[-1]) == ANSWER


def test_a_caller_who_hangs_up_frees_every_stage(office):
    with Caller(office) as caller:
        for own in ({}, {"conversation": "none"}):
            caller.send("response.create", response={"input": [user_text("ramble")], **own})
        caller.until("response.output_audio.delta")
    office.assert_nothing_held()
    office.report()
    time.sleep(0.2)
    assert office.report() == {"desk": [], "horn": []}


def test_a_dead_worker_fails_the_response_at_once_and_the_call_goes_on_with_its_history(office):
    with Caller(office) as caller:
        events = caller.ask("die")
        assert (
            "Worker 'two' (back) exited"
            in events[-1]["response"]["status_details"]["error"]["message"]
        )
        assert eventually(lambda: httpx.get(f"{office.url}/health").status_code == 200)
        assert text_of(caller.retrieve(events[0]["item"]["id"])) == "die"
        assert caller.ask("Still there?")[-1]["response"]["status"] == "completed"
        assert office.prompts()[-1][0].split() == ["user:", "die", "Still", "there?"]


@each_version("docs/realtime.md")
def test_the_example_in_the_docs(code, office, capsys):
    exec(code.replace("http://127.0.0.1:8000", office.url))
    assert capsys.readouterr().out == f"{ANSWER}\n"


def test_a_beta_client_is_told_why_it_would_hear_nothing(office):
    with pytest.raises(InvalidStatus) as caught:
        connect(
            f"ws{office.url[4:]}/v1/realtime", additional_headers={"OpenAI-Beta": "realtime=v1"}
        )
    assert "GA protocol" in json.loads(caught.value.response.body)["error"]["message"]


def test_noise_reduction_quietens_the_hiss(office, speech):
    samples = Audio.from_pcm16(speech(QUESTION) + silence(1), RATE).samples
    noisy = Audio(
        samples + np.random.default_rng(0).normal(0, 0.005, len(samples)), RATE
    ).to_pcm16()

    def levels(reduction):
        with Caller(
            office, audio={"input": MANUAL["input"] | {"noise_reduction": reduction}}
        ) as caller:
            caller.append(noisy)
            caller.send("input_audio_buffer.commit")
            (content,) = caller.retrieve(caller.expect(TRANSCRIBED)["item_id"])["item"]["content"]
        kept = Audio.from_pcm16(base64.b64decode(content["audio"]), RATE).samples
        return kept[:RATE].std(), kept[-RATE // 2 :].std()

    (voice, hiss) = levels(None)
    (voice_left, hiss_left) = levels({"type": "far_field"})
    assert voice_left > 0.85 * voice and hiss_left < 0.5 * hiss
