"""Everything that needs a GPU, offline: the parity tests, then each family at its real size with random weights."""

import argparse
import math
import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import yaml

from streamflow import Pipeline
from streamflow.engines import AutoregressiveEngine
from streamflow.partitions.loading import load_components, warm_up
from streamflow.topology import load_topology

from .gpu_families import CONTEXT, FAMILIES

ROOT = Path(__file__).parent.parent
PARITY = ["tests/gpu", *(f"tests/kernels/test_{name}.py" for name in ("triton", "flashinfer", "ipc"))]
REQUESTS_EACH, STEPS = 3, 30


def seconds_each(work, device, repeats):
    """Work is queued without waiting, as a worker does, so this is the slower of the host and the device."""
    synchronize = torch.get_device_module(device).synchronize
    for _ in range(3):
        work()
    synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return (time.perf_counter() - started) / repeats


def bandwidth(device):
    source, target = torch.ones(2, 1 << 29, dtype=torch.uint8, device=device)
    return 2 * source.nbytes / seconds_each(lambda: target.copy_(source), device, 10)


def bytes_read(step, setup, component, requests):
    """The weights and KV entries that a step must read."""
    type(component).estimate(setup)
    tensors = {name: shape for source in setup._sources for name, shape in source.taken.items()}
    values = sum(step.reads(name, setup, requests) * math.prod(shape) for name, shape in tensors.items())
    if not isinstance(component.engine, AutoregressiveEngine):
        return values * setup.dtype.itemsize
    entries = component.engine.cache.shape._replace(record_width=0).bytes_for(requests * CONTEXT, setup.dtype)
    return values * setup.dtype.itemsize + entries


def stepper(engine, following):
    """A function that runs one more step."""
    results = []

    def step():
        jobs, finished = following(results), {}
        for job in jobs:
            engine.submit(job)
        while engine.waiting:
            finished |= engine.step()
        results[:] = [finished[job] for job in jobs]
        for failure in (result for result in results if isinstance(result, Exception)):
            raise failure

    step()
    return step


@torch.inference_mode()
def time_steps(name, path, device):
    family, topology = FAMILIES[name], load_topology(path, device=device, random_weights=True)
    (worker,), folders = topology.workers, {each: topology.fetch(each, weights=False) for each in family.checkpoints}
    speed = bandwidth(device)
    components = load_components(topology, worker, folders, lambda doing: None)
    print(f"\n## {name}\n\nMemory bandwidth, by a large copy: {speed / 1e9:.0f} GB/s\n")
    print("| Step | Attention | Jobs | ms | Floor, ms | Replayed |\n|---|---|---|---|---|---|")
    for node, step in family.steps.items():
        component, runner = components[node], components[node].engine.runner
        warm_up(component)
        for count in sorted({min(count, component.settings.max_batch or 32) for count in step.counts or family.aims}):
            with runner.lane.visit():
                work = stepper(component.engine, step.jobs(component, count))
                eager, seconds = runner.eager_steps, seconds_each(work, device, STEPS)
            floor = bytes_read(step, topology.setup(node, folders, estimating=True), component, count) / speed
            cells = node, runner.paths.kernels.attention, count, f"{seconds * 1e3:.2f}", f"{floor * 1e3:.2f}"
            print("|", " | ".join(map(str, (*cells, runner.eager_steps == eager))), "|", flush=True)


def time_requests(family, path, device):
    def client(name, turns=REQUESTS_EACH):
        timings = []
        for turn in range(turns):
            (task, inputs, params), started, first, made = family.request(f"{name}.{turn}"), time.perf_counter(), 0, 0
            for output, value in pipeline.stream(task, inputs, **params):
                if worth := family.worth(output, value):
                    first, made = first or time.perf_counter() - started, made + worth
            timings.append((first, made))
        return timings

    with Pipeline(path, device=device, random_weights=True) as pipeline:
        client("warm-up", 1)
        print(f"\n| Requests at once | {family.unit.capitalize()} | Aim | Median first output, ms |\n|---|---|---|---|")
        for count, aim in family.aims.items():
            started = time.perf_counter()
            with ThreadPoolExecutor(count) as pool:
                timings = np.concatenate(list(pool.map(client, [f"{count}.{n}" for n in range(count)])))
            rate = timings[:, 1].sum() / (time.perf_counter() - started)
            print(
                f"| {count} | {rate:.1f} | {f'{aim:.1f}' if aim else ''} | {np.median(timings[:, 0]) * 1e3:.0f} |",
                flush=True,
            )


def time_family(name, configs, device, attention):
    family, topology = FAMILIES[name], yaml.safe_load((ROOT / f"topologies/{name}.yaml").read_text())
    topology["checkpoints"] = {key: str(configs.resolve() / folder) for key, folder in family.checkpoints.items()}
    for node in (node for partition in topology["partitions"].values() for node in partition["nodes"]):
        topology["nodes"][node] = {**topology.setdefault("nodes", {}).get(node, {}), **family.settings.get(node, {})}
        topology["nodes"][node]["attention"] = attention
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "topology.yaml").write_text(yaml.safe_dump(topology, sort_keys=False))
        # In a process of its own, which gives the device back for the worker that follows.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(time_steps, name, path, device).result()
        time_requests(family, path, device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path, help="a folder that has a folder of configs for each checkpoint")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--attention", default="auto", choices=["auto", "flashinfer", "triton", "torch"])
    parser.add_argument("--only", choices=["parity", "speed"])
    arguments = parser.parse_args()
    failed = False
    if arguments.only != "speed":
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "on_gpu and not downloads", *PARITY]
        failed = subprocess.run(command, cwd=ROOT).returncode
    for name in arguments.families if arguments.only != "parity" else ():
        time_family(name, arguments.configs, arguments.device, arguments.attention)
    sys.exit("A parity test failed." if failed else 0)


if __name__ == "__main__":
    main()
