"""Realtime, on the clerk: responses that call functions, run side by side, or end early."""

from tests.helpers import eventually

from .caller import RATE, Caller, audio_of, kinds, of_type, recital, text_of, user_text
from .clerk import ANSWER, CALLS, SECONDS_PER_WORD, TOOLS

READ = {"conversation": "none", "instructions": "Read the user's message aloud, verbatim."}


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
    office.wait_for_clients_to_go()
    office.assert_nothing_held()
    office.report()
    assert office.report() == {"desk": [], "horn": []}


def test_a_dead_worker_fails_the_response_at_once_and_the_call_goes_on_with_its_history(office):
    with Caller(office) as caller:
        events = caller.ask("die")
        assert (
            "Worker 'two' (back) exited"
            in events[-1]["response"]["status_details"]["error"]["message"]
        )
        assert eventually(lambda: office.health().status_code == 200)
        assert text_of(caller.retrieve(events[0]["item"]["id"])) == "die"
        assert caller.ask("Still there?")[-1]["response"]["status"] == "completed"
        assert office.prompts()[-1][0].split() == ["user:", "die", "Still", "there?"]
