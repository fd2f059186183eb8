import random

import pytest
import torch
from torch.nn import functional as F

from streamflow import RequestError, StreamflowError
from streamflow.engines import (
    AutoregressiveEngine,
    BatchedEngine,
    Buckets,
    KVCache,
    KVContext,
    KVShape,
    Sampling,
)
from streamflow.engines.device.staging import Staging
from streamflow.engines.device.streams import DeviceStream
from streamflow.engines.sampling import Sampler, stage_sampling
from tests.helpers import seeds
from tests.sync_guard import HostSync, guard, no_host_sync

CPU = torch.device("cpu")
SHAPE = KVShape(layers=2, heads=2, head_size=4)
# 4 query, 2 key, 2 value heads.
TABLE = torch.randn(50, SHAPE.layers, 8, 4, generator=torch.Generator().manual_seed(0))
WINDOWS = (None, 5)


def forward(step, ids):
    parts = [
        TABLE.index_select(0, ids)[:, layer].split((4, 2, 2), 1) for layer in range(SHAPE.layers)
    ]
    return {
        "rows": torch.cat(
            [step.attend(layer, *parts[layer], WINDOWS[layer]) for layer in range(2)], 1
        )
    }


def dense(before, ids, causal):
    """The same, with no cache."""
    entries = torch.arange(len(before) + len(ids))
    total = len(before) + len(ids)
    distance = entries[len(before) :, None] - entries
    outputs = []
    for layer, window in enumerate(WINDOWS):
        query, key, value = (
            part.transpose(0, 1) for part in TABLE[before + ids, layer].split((4, 2, 2), 1)
        )
        visible = (distance >= (0 if causal else -total)) & (distance < (window or total))
        scores = (query[:, len(before) :] @ key.repeat_interleave(2, 0).mT / 2).masked_fill(
            ~visible, -torch.inf
        )
        outputs.append(
            (scores.softmax(-1) @ value.repeat_interleave(2, 0)).transpose(0, 1).flatten(1)
        )
    return torch.cat(outputs, 1)


def engine_with(tokens=256, step=forward, guarded=True, **options):
    cache = KVCache(SHAPE, tokens, torch.float32, CPU, page_size=4)
    for layer in cache.store.layer_pages:
        layer[1:] = torch.nan  # what an earlier request, or the allocator, may have left
    engine = AutoregressiveEngine(step, cache, row_outputs=["rows"], **options)
    return guard(engine) if guarded else engine


def sampler_for(settings, positions, fixed=False, device=CPU):
    path = stage_sampling(settings, positions, staging := Staging(DeviceStream(device)), fixed)
    staging.upload()
    return Sampler(path, map(staging.reader, range(len(staging))))


def submitted(job, request=0):
    job.request = request
    job.engine.submit(job)
    return job


@pytest.mark.parametrize("guarded", [True, False], ids=["torch kernels", "C kernels"])
@pytest.mark.parametrize("seed", seeds(5, range(15)))
def test_random_extensions_forks_and_cancels_in_a_tight_cache_match_dense_attention(seed, guarded):
    rng = random.Random(seed)
    limits = {"max_batch": rng.randint(1, 6), "prefill_tokens": rng.randint(1, 12)}
    engine = engine_with(rng.choice([40, 64, 400]), guarded=guarded, **limits)
    contexts = []
    pending = {}
    checked = 0

    def act():
        nonlocal checked
        for _ in range(rng.randint(0, 3) if len(pending) < 8 else 0):
            context, before = rng.choice([(None, []), *contexts])
            ids = [
                rng.choice([1, 1, 1, 1, 1, rng.randrange(50)])
                for _ in range(rng.choice([1, 1, rng.randint(1, 20)]))
            ]
            if len(before) + len(ids) <= 40:
                causal = rng.random() < 0.8
                keep = rng.random() < 0.8
                job = engine.extend(context, {"ids": ids}, keys=ids, causal=causal, keep=keep)
                pending[submitted(job, rng.randrange(5))] = before, ids, causal, keep
        if pending and rng.random() < 0.1:
            engine.withdraw(job := rng.choice(list(pending)))
            del pending[job]
        for job, result in engine.step() if pending else ():
            before, ids, causal, keep = pending.pop(job)
            rows = result.outputs["rows"]
            torch.testing.assert_close(
                rows, dense(before, ids, causal)[-len(rows) :], atol=1e-5, rtol=0
            )
            contexts.append((result.context, before + ids * keep))
            checked += 1
        while len(contexts) > 6:
            contexts.pop(rng.randrange(len(contexts)))

    for _ in range(150):
        act()
    assert checked > 10
    while pending:
        engine.withdraw(pending.popitem()[0])
    contexts.clear()
    assert engine.held() == {"jobs": 0, "pages": 0}


def test_a_fork_shares_full_pages_and_a_finished_prefix_is_reused():
    engine = engine_with()
    ids = list(range(18))
    base = engine.extend(None, {"ids": ids}, keys=ids).run_alone().context
    forks = [engine.extend(base, {"ids": [n]}, keys=[n]).run_alone().context for n in range(3)]
    assert engine.held()["pages"] == 5 + 2
    del base, forks
    again = engine.extend(None, {"ids": ids}, keys=ids).run_alone()
    assert (again.context.reused, len(again.outputs["rows"])) == (16, 2)
    assert engine.extend(None, {"ids": ids}, keys=[99, *ids[1:]]).run_alone().context.reused == 0


def test_decoding_goes_on_during_a_long_prefill():
    engine = engine_with(prefill_tokens=8)
    prompt = submitted(engine.extend(None, {"ids": [1] * 30}))
    for steps in range(1, 5):
        token = submitted(engine.extend(None, {"ids": [2]}), request=1)
        assert {job for job, _ in engine.step()} == ({token, prompt} if steps == 4 else {token})


def test_a_stalled_request_gives_up_its_pages_and_gets_them_back():
    engine = engine_with(tokens=16)
    stalled = engine.extend(None, {"ids": list(range(13))}).run_alone().context
    younger = submitted(engine.extend(None, {"ids": [7] * 16}), request=1)
    assert [job for job, _ in engine.step()] == [younger]
    assert engine.cache.preemptions == 1
    resumed = engine.extend(stalled, {"ids": [3]}).run_alone()
    torch.testing.assert_close(resumed.outputs["rows"], dense(list(range(13)), [3], True))
    with pytest.raises(RequestError, match="needs 17 tokens of KV cache"):
        engine.extend(None, {"ids": [1] * 17})


def test_cross_attention_reads_a_context_that_another_engine_wrote():
    def read(step, ids):
        return {"rows": step.cross_attend(0, TABLE.index_select(0, ids)[:, 0, :4])}

    written = engine_with().extend(None, {"ids": [4, 5, 6]}).run_alone().context
    rows = (
        engine_with(step=read).extend(None, {"ids": [9]}, cross=written).run_alone().outputs["rows"]
    )
    key, value = TABLE[[4, 5, 6], 0, 4:].transpose(0, 1).split(2)
    expected = F.scaled_dot_product_attention(TABLE[9, 0, :4, None], key, value, enable_gqa=True)
    torch.testing.assert_close(rows.flatten(), expected.flatten())


def test_a_job_that_raises_or_gives_nan_fails_alone():
    def pick(step, ids):
        rows = forward(step, ids)["rows"]
        return {"rows": rows, "token": step.sample(rows.index_select(0, step.last_rows))}

    engine = engine_with(step=pick)
    poisoned = KVContext.from_tensor(torch.full((2, 9, 2, 2, 4), torch.nan))
    jobs = [
        submitted(engine.extend(context, {"ids": [id]}))
        for context, id in ((None, 3), (None, 999), (poisoned, 3))
    ]
    good, out_of_range, nan = map(dict(engine.step()).get, jobs)
    assert good.token == int(dense([], [3], True).argmax())
    assert isinstance(out_of_range, IndexError)
    with pytest.raises(StreamflowError, match="not finite"):
        _ = nan.token


def test_the_batched_engine_stacks_equal_buckets_and_carries_state():
    batches = []

    def running_sum(x, mask, state):
        batches.append(len(x))
        sums = x.cumsum(1) + state[:, None]
        return sums * mask, sums[:, -1]

    engine = guard(BatchedEngine(running_sum, CPU, max_batch=8))
    buckets = Buckets([4, 8])
    jobs = [
        submitted(engine.run(*buckets.pad(torch.ones(n)), torch.tensor(10.0 * n)))
        for n in (3, 6, 4)
    ]
    results = dict(engine.step() + engine.step())
    assert batches == [2, 1]
    assert results[jobs[0]][0].tolist() == [31, 32, 33, 0]
    assert [float(results[job][1]) for job in jobs] == [33, 66, 44]
    assert [buckets.fit(n) for n in (1, 8, 9)] == [4, 8, 12]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 1, "top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"temperature": 1, "top_p": 1e-60}, [0, 1, 0, 0]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"repetition_penalty": 2, "penalised": {1}}, [0, 0, 0, 1]),
    ],
)
def test_samples_follow_the_distribution(settings, expected):
    count = 20_000
    sampler = sampler_for([Sampling(seed=7, **settings)] * count, range(count))
    tokens = sampler.sample(torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(count, -1))
    assert (tokens.bincount(minlength=4) / count).tolist() == pytest.approx(expected, abs=0.012)


def test_a_sample_depends_on_seed_position_and_draw_and_not_on_the_batch():
    rng = random.Random(0)
    logits = torch.randn(40, 300, generator=torch.Generator().manual_seed(0))
    rows = [
        Sampling(
            seed,
            rng.choice([0, 0.7, 1]),
            rng.choice([0, 20, 999]),
            rng.choice([1, 0.9]),
            1.5,
            range(seed % 3 * 90),
        )
        for seed in range(40)
    ]
    sampler = sampler_for(rows, [5] * 40)
    with no_host_sync():
        together = sampler.sample(logits)
        redrawn = sampler.sample(logits, draw=1)
    assert together.tolist() == [
        int(sampler_for([row], [5]).sample(logits[None, row.seed])) for row in rows
    ]
    assert not torch.equal(together, redrawn)
    assert not torch.equal(together, sampler_for(rows, [6] * 40).sample(logits))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * x.sum().item(),
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x[x > 0],
        lambda x: x + len(x.tolist()),
        lambda x: x + torch.tensor([1.0]),
        lambda x: x.nonzero(),
    ],
)
def test_the_guard_catches_a_planted_sync(step):
    with pytest.raises(HostSync):
        guard(BatchedEngine(step, CPU, 1)).run(torch.ones(3)).run_alone()
