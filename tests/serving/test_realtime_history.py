"""Realtime, on the clerk: a conversation's items, and what is forgotten when it grows long."""

import pytest

from tests.helpers import eventually

from .caller import Caller, recital, text_of, user_text
from .clerk import ANSWER, CONTEXT_WORDS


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
