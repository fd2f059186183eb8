import pytest

from streamflow import GraphError, RequestError, StreamflowError
from streamflow.chunk_policies import Fixed, Gather
from streamflow.chunk_policies.chunker import END
from streamflow.graph import Keep, Loop, Node, Turn, Walk
from streamflow.model import Kind, Model, Task

from .cluster import Cluster
from .toys import Toy, a, b, c

SPLIT = {"a": "one", "b": "two", "c": "three"}


def cluster_for(wire, placement=None):
    walk = Walk(wire)

    def choose(request):
        yield walk(**request.inputs)

    kinds = {
        "inputs": dict.fromkeys(walk.inputs, Kind()),
        "outputs": dict.fromkeys(walk.outputs, Kind()),
    }
    return Cluster(Model({"task": Task(choose=choose, walks=(walk,), **kinds)}), placement)


def counting(x, limit=None):
    def turn(x):
        y = a.add(x, 1)
        return Turn(y, emit=y)

    return Loop(turn, limit=limit)(x)[1]


def leaking(x):
    inside = []
    Loop(lambda x: inside.append(a.add(x, 1)) or inside[0], limit=2)(x)
    return {"y": inside[0]}


@pytest.mark.parametrize(
    ("wire", "message"),
    [
        (lambda x, unused: {"y": a.add(x, 1)}, "Input 'unused' .* leads to no output"),
        (lambda x: a.add(x, 1), "must return a dict"),
        (lambda x: {"y": a.ad(x, 1)}, "no op 'ad'. Did you mean 'add'"),
        (lambda x: {"y": a.add(x)}, "a.add is wired to the wrong number of inputs"),
        (lambda x: {"y": a.add(1, 2)}, "needs at least one stream"),
        (lambda x: {"y": a.square(a.remember(x, None))}, "several streams as one argument"),
        (lambda x: {"y": a.add(x, 1) if x else x}, "no value while a graph is built"),
        (lambda x: {"y": x.chunked(Gather)}, "takes an instance"),
        (lambda x: {"y": x.chunked(Gather()).chunked(Fixed(2))}, "already has a chunk policy"),
        (lambda x: {"y": Loop(lambda x: x)(x)}, "runs no op"),
        (
            lambda x: {"y": Loop(lambda x: a.remember(x, None))(x)},
            "starts with 1 values but its body carries 2",
        ),
        (lambda x: {"y": Loop(lambda x: a.weigh(x.chunked(Fixed(2))))(x)}, "would wait for ever"),
        (
            lambda x: {"y": Loop(lambda x: a.add(x, a.square(x).repeated()))(x)},
            "carry it round the loop",
        ),
        (lambda x: {"y": Keep(x)}, "which no node writes"),
        (leaking, "from inside a loop"),
    ],
)
def test_bad_wiring_is_refused_when_the_graph_is_built(wire, message):
    with pytest.raises(GraphError, match=message):
        Walk(wire)


def test_two_nodes_cannot_share_a_name():
    with pytest.raises(GraphError, match="both named 'a'"):
        cluster_for(lambda x: {"y": Node("a", Toy).square(a.square(x))})


def test_a_task_picks_each_walk_from_the_last_result_and_runs_only_those_nodes():
    @Walk
    def parity(x):
        return {"even": a.divisible(x, 2), "x": Keep(a.add(x, 0))}

    @Walk
    def on_even(x, step):
        return {"y": b.add(x, step)}

    @Walk
    def on_odd(x):
        return {"y": c.add(x, 20)}

    def choose(request):
        found = yield parity(x=request.input("x"))
        yield on_even(x=found["x"], step=10) if found["even"] == [True] else on_odd(x=found["x"])

    task = Task(
        choose=choose, walks=(parity, on_even, on_odd), inputs={"x": Kind()}, outputs={"y": Kind()}
    )
    cluster = Cluster(Model({"task": task}), SPLIT)
    assert cluster.run("task", {"x": [4]}) == {"y": [14]}
    assert (cluster.components["b"].fired, cluster.components["c"].fired) == (1, 0)
    assert cluster.run("task", {"x": [5]}) == {"y": [25]}
    assert cluster.held() == {}


def test_a_reader_that_stops_holds_back_only_its_own_request():
    cluster = cluster_for(
        lambda x, turns: {"y": b.add(counting(x, turns).buffered(3), 0).buffered(2)}, SPLIT
    )
    stalled = cluster.open("task", {"x": [0], "turns": [10**9]})
    cluster.settle()
    # Two credits, the unread outputs, one in each stage.
    assert cluster.components["a"].fired <= 3 + 2 + 4 + 3
    assert len(cluster.run("task", {"x": [0], "turns": [50]})["y"]) == 50
    stalled.cancel()
    assert cluster.held() == {}


def test_a_reader_that_finishes_early_cancels_an_endless_loop_upstream():
    cluster = cluster_for(lambda x: {"y": b.take(counting(x), 3)}, SPLIT)
    assert cluster.run("task", {"x": [0]}) == {"y": [1, 2, 3]}
    assert cluster.held() == {}


def test_a_reader_waits_for_late_input_and_outlives_it():
    cluster = cluster_for(lambda x: {"y": a.size_of(x.chunked(Fixed(2, endless=True)))})
    session = cluster.open("task", {"x": None})
    cluster.send(session, "x", [1, 2, 3])
    cluster.settle()
    assert (session.poll(), session.poll()) == (("y", 2), None)
    cluster.send(session, "x", [END])
    assert cluster.finish(session) == [{"y": [1, 0, 0, 0]}]


def test_a_list_of_jobs_gives_its_results_in_order_or_its_error_and_can_be_cancelled():
    cluster = cluster_for(lambda x: {"y": a.squares(x)})
    good, bad, cancelled = (
        cluster.open("task", {"x": [values]}) for values in ([3, 1, 2], [1, [1, 2], 3], [5] * 50)
    )
    engine = cluster.components["a"].squarer
    forward, engine.forward = engine.forward, lambda x: forward(x.view(len(x)))
    assert cluster.finish(good, bad)[0] == {"y": [[9, 1, 4]]}
    assert "a.squares failed: RuntimeError" in str(bad.error)
    assert engine.waiting
    cancelled.cancel()
    assert cluster.held() == {}


def test_a_window_may_be_larger_than_the_credit_of_its_edge():
    cluster = cluster_for(
        lambda x: {"y": b.total(a.add(x, 0).buffered(1).chunked(Gather()))}, SPLIT
    )
    assert cluster.run("task", {"x": [1] * 40}) == {"y": [80]}


def test_a_loop_in_one_worker_sends_no_message_per_turn():
    cluster = cluster_for(lambda x: {"y": Loop(lambda x: b.square(a.add(x, 1)), limit=500)(x)})
    cluster.run("task", {"x": [0]})
    assert cluster.components["a"].fired == 500
    assert cluster.frames_sent < 10


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("refuse", RequestError, "No, thank you."),
        ("raise", StreamflowError, "a.misbehave failed: KeyError: 'oops'"),
        (
            "unsendable",
            StreamflowError,
            "a.misbehave failed: TypeError: this object cannot cross between processes",
        ),
    ],
)
def test_a_failing_op_fails_only_its_request(how, kind, message):
    cluster = cluster_for(lambda x: {"y": b.take(a.misbehave(x), 9)}, SPLIT)
    bad = cluster.open("task", {"x": ["fine", how]})
    good = cluster.open("task", {"x": ["fine"] * 3})
    assert cluster.finish(bad, good)[1] == {"y": ["fine"] * 3}
    assert type(bad.error) is kind
    assert str(bad.error).startswith(message)
    assert cluster.held() == {}


@pytest.mark.parametrize(
    ("task", "inputs", "params", "message"),
    [
        ("tusk", ["x"], {}, "No task 'tusk' is served here. Did you mean 'task'"),
        ("task", ["z"], {}, "no input 'z'"),
        ("task", ["x"], {"sead": 1}, "sead: Unknown key. Did you mean 'seed'"),
        ("task", ["x"], {"temperature": -1}, "temperature: .* greater than or equal to 0"),
    ],
)
def test_a_bad_request_is_refused_before_it_starts(task, inputs, params, message):
    cluster = cluster_for(lambda x: {"y": a.square(x)})
    with pytest.raises(RequestError, match=message):
        cluster.manager.open(task, params, inputs)
    assert cluster.held() == {}
