import random
from collections import deque

import pytest

from streamflow import GraphError
from streamflow.chunk_policies import (
    Arrived,
    Chunk,
    ChunkPolicy,
    Clauses,
    ContextWindow,
    Cut,
    Fixed,
    Gather,
    Ramp,
    Repeat,
    SlidingWindow,
)
from streamflow.chunk_policies.chunker import BREAK, END, STARVED, Chunker


class UpToAMultipleOfSeven(ChunkPolicy):
    """A user's policy that looks at content and forgets about the tail."""

    left = 2

    def cut(self, backlog):
        return next(
            (Cut(index + 1) for index, item in enumerate(backlog.items) if item % 7 == 0), None
        )


def drain(policy, items, rng=None, unpacking=None, most=10_000):
    """What a reader gets, with the items arriving in random bursts, or else all at once."""
    chunker = Chunker(policy, unpacking)
    waiting = deque([*items, END])
    arrived = deque()
    got = []
    while len(got) < most and (value := chunker.pull(arrived)) is not END:
        if value is STARVED:
            assert waiting, "the policy is still waiting after the end"
        else:
            got.append(value)
        if value is STARVED or rng is None or rng.random() < 0.3:
            arrived.extend(
                waiting.popleft()
                for _ in range(min(rng.randint(0, 6) if rng else most, len(waiting)))
            )
    return got


def random_policy(rng):
    size = rng.randint(1, 9)
    left = rng.randint(0, 5)
    right = rng.randint(0, 5)
    return rng.choice(
        [
            Fixed(size),
            SlidingWindow(size + left, size),
            ContextWindow(size, left=left, right=right),
            Ramp(size, size * rng.randint(1, 5), left=left, right=right),
            Gather(),
            UpToAMultipleOfSeven(),
        ]
    )


@pytest.mark.parametrize("seed", range(20))
def test_each_item_is_new_exactly_once_with_true_context_however_it_arrives(seed):
    rng = random.Random(seed)
    for _ in range(50):
        policy = random_policy(rng)
        numbers = iter(range(1, 1000))
        segments = [
            [next(numbers) for _ in range(rng.choice([0, 1, rng.randint(0, 60)]))]
            for _ in range(rng.randint(1, 3))
        ]
        stream = [item for segment in segments for item in (*segment, BREAK)]
        got = drain(policy, stream, rng)
        assert got == drain(policy, stream)
        for segment in segments:
            chunks = got[: got.index(BREAK)]
            got = got[got.index(BREAK) + 1 :]
            done = 0
            for chunk in (Chunk(chunk) if isinstance(chunk, list) else chunk for chunk in chunks):
                stop = done + len(chunk.new)
                assert (
                    chunk.items
                    == segment[max(done - policy.left, 0) : stop + getattr(policy, "right", 0)]
                )
                assert chunk.new == segment[done:stop]
                done = stop
            assert done == len(segment)
        assert got == []


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (Fixed(3), ["abc", "def", "g"]),
        (SlidingWindow(4, 2), ["abcd", "CDef", "EFg"]),
        (SlidingWindow(9), ["abcdefg"]),
        (ContextWindow(3, left=1, right=2), ["abcDE", "CdefG", "Fg"]),
        (Ramp(1, 3), ["a", "bc", "def", "g"]),
    ],
)
def test_chunks_with_their_context_in_capitals(policy, expected):
    chunks = drain(policy, "abcdefg")
    assert [
        "".join(item if item in chunk.new else item.upper() for item in chunk.items)
        for chunk in chunks
    ] == expected


def test_a_chunk_does_not_wait_for_more_than_it_shows():
    chunker = Chunker(ContextWindow(2, right=1))
    assert chunker.pull(deque("ab")) is STARVED
    assert chunker.pull(deque("c")) == Chunk(["a", "b", "c"], right=1)


def test_endless_policies_outlive_the_stream():
    assert [chunk.new for chunk in drain(Fixed(2, endless=True), "abc", most=4)] == [
        ["a", "b"],
        ["c"],
        [],
        [],
    ]
    assert drain(Repeat(), "ab", most=4) == ["a", "b", "b", "b"]
    assert drain(Repeat(), "", most=4) == []


def test_gather_gives_one_list_for_each_segment_even_an_empty_one():
    assert drain(Gather(), []) == [[]]
    assert drain(Gather(), [1, BREAK, BREAK, 2]) == [[1], BREAK, [], BREAK, [2]]


def test_split_makes_each_item_a_segment_and_a_ramp_keeps_growing_across_them():
    got = drain(Ramp(1, 4, left=1), ["abc", BREAK, "defgh"], unpacking="split")
    assert [value if value is BREAK else "".join(value.items) for value in got] == [
        "a",
        "abc",
        BREAK,
        "defg",
        "gh",
        BREAK,
    ]


@pytest.mark.parametrize(
    ("policy", "clauses"),
    [
        (Clauses(), ["Well, ", "yes, it is. ", "Is it? ", "Yes"]),
        (
            Clauses(),
            ["Dr. J. Smith paid $1,000.50 at 10:30 in the U.S. today. ", '"Really?" ', "Yes."],
        ),
        (Clauses(), ["Steps:\n", "1. Boil water\n", "2. Wait"]),
        (Clauses(), ["Jan. 5 is No. 1. ", "No. ", "Pens etc. are not."]),
        (Clauses(first_longest=20), ["You should always ", "call 911 first."]),
        (Clauses(first_longest=20), ["They then crowned ", "Henry VIII there."]),
        (Clauses(first_longest=20), ["They all lived near ", "Oak St. once."]),
        (Clauses(first_longest=20), ["A TITLE WITH MANY WORDS ", "IS CUT AS EARLY"]),
        (Clauses(), ["你好。", "再见"]),
        (
            Clauses(first_longest=12),
            ["The capital of France ", "is a city that many people visit."],
        ),
        (Clauses(longest=4), ["xxxxxxxx", "xxx"]),
    ],
)
def test_clauses(policy, clauses):
    assert drain(policy, ["".join(clauses)], unpacking="flatten") == clauses


def test_clauses_keep_every_character_and_ignore_how_the_text_was_split():
    rng = random.Random(0)
    words = [
        "Mr.",
        "a",
        "word",
        "3.14",
        "end.",
        "so,",
        "why?",
        '"no."',
        "\n",
        "x" * 40,
        "e.g.",
        "No.",
        "Al",
        "VIII",
        "St",
        "Stop",
        "...",
        "你。",
        "",
    ]
    for _ in range(300):
        text = " ".join(rng.choices(words, k=rng.randint(0, 40)))
        policy = Clauses(
            shortest=rng.randint(0, 30),
            longest=rng.randint(1, 40),
            first_longest=rng.randint(1, 40),
        )
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(0, 60)))
        pieces = [
            text[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(text)], strict=True)
        ]
        clauses = drain(policy, pieces, rng, "flatten")
        assert "".join(clauses) == text
        assert clauses == drain(policy, [text], unpacking="flatten")


def test_impossible_sizes_and_cuts_are_refused():
    class Greedy(ChunkPolicy):
        def cut(self, backlog):
            return Cut(5)

    with pytest.raises(GraphError, match="size must be at least 1"):
        Fixed(0)
    with pytest.raises(GraphError, match="size must be at least 3"):
        SlidingWindow(2, stride=3)
    with pytest.raises(GraphError, match=r"Greedy.* of 1 waiting"):
        drain(Greedy(), [1])


def test_all_that_has_arrived_is_one_chunk_which_crosses_no_segment():
    chunker = Chunker(Arrived(endless=True))
    arrived = deque([1, 2])
    assert [chunker.pull(arrived), chunker.pull(arrived)] == [Chunk([1, 2]), STARVED]
    arrived += [3, BREAK, 4, 5, END]
    got = [chunker.pull(arrived) for _ in range(4)]
    assert got == [Chunk([3]), BREAK, Chunk([4, 5]), Chunk([])]
