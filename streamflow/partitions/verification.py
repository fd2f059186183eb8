"""`streamflow verify`: runs a topology's example requests in its real workers, with each fast path beside the plain."""

import asyncio
import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..errors import StreamflowError, TopologyError
from ..topology import Topology
from .replay import alike
from .supervisor import Supervisor

_WORDS = {True: "the same outputs", False: "different outputs"}
_SWITCHED_OFF = {"attention": "torch", "kernels": "torch", "cuda_graphs": "false"}


class Verdict(NamedTuple):
    place: str
    path: str
    detail: str
    passed: bool | None
    """None if the path is off, or nothing reached it."""
    remedy: str


async def verify(topology: Topology, report: Callable[[str], None]) -> list[Verdict]:
    if not any(topology.model.tasks[task].examples for task in topology.tasks):
        raise TopologyError(f"The tasks of {topology.model_name} list no `examples`, so there is nothing to run.")
    # The caches stay small, since graphs are captured only after they would have grown.
    workers = {name: worker._replace(kv_memory=0) for name, worker in topology.workers.items()}
    supervisor = Supervisor(dataclasses.replace(topology, workers=workers), report, checking=True)
    try:
        await supervisor.start()
        return await Verification(supervisor, report).run()
    finally:
        supervisor.stop()


class Verification:
    """Each path is checked with those that have already passed, so that one fault is reported once."""

    def __init__(self, supervisor: Supervisor, report: Callable[[str], None]) -> None:
        self._supervisor, self._report, self._topology = supervisor, report, supervisor.topology
        self._examples = [
            (task, inputs(supervisor.facts) if callable(inputs) else inputs, params)
            for task in self._topology.tasks
            for inputs, params in self._topology.model.tasks[task].examples
        ]
        self._sound: dict[str, list[str]] = {node: [] for node in self._topology.nodes}
        self._verdicts: list[Verdict] = []

    async def run(self) -> list[Verdict]:
        self._report("checking kernels")
        for node, facts in (await self._compare_steps("kernels", "attention")).items():
            findings = facts["findings"]
            attention = {"attention": findings.pop("attention")} if "attention" in findings else {}
            self._judge(node, "kernels", facts["kernels"] != "torch" and f"{facts['kernels']} kernels", findings)
            self._judge(
                node, "attention", facts["attention"] != "torch" and f"{facts['attention']} attention", attention
            )
        self._report("checking CUDA graphs")
        nodes = await self._compare_steps("cuda_graphs")
        for node, facts in nodes.items():
            refusal = {"capture": {"crash": facts["refusal"]}} if facts["refusal"] else {}
            self._judge(node, "cuda_graphs", facts["cuda_graphs"] and "CUDA graphs", facts["findings"] | refusal)
        await self._compare_requests([node for node, facts in nodes.items() if facts["overlap"]])
        order = [node for worker in self._topology.workers.values() for node in worker.nodes]
        return sorted(
            self._verdicts, key=lambda verdict: order.index(verdict.place) if verdict.place in order else len(order)
        )

    async def _compare_steps(self, *keys: str) -> dict[str, Any]:
        await self._switch({node: [*sound, *keys] for node, sound in self._sound.items()}, compare=keys[0])
        await asyncio.gather(*(self._request(*example) for example in self._examples * 2))
        return await self._nodes()

    async def _nodes(self) -> dict[str, Any]:
        """Of a node that is in several workers, the one that ran most."""
        found = [pair for answer in (await self._switch({})).values() for pair in answer["nodes"].items()]
        return dict(sorted(found, key=lambda pair: pair[1]["steps"]))

    async def _compare_requests(self, overlapping: list[str]) -> None:
        sharing = self._topology.ipc_workers
        expected = await self._outputs(self._sound) if overlapping or sharing else None
        for node in self._sound:
            passed, detail = None, "off"
            if node in overlapping:
                self._report(f"checking overlap in {node}")
                same = alike(await self._outputs(self._sound | {node: [*self._sound[node], "overlap"]}), expected)
                passed, detail = (same, _WORDS[same]) if (await self._nodes())[node]["steps"] else (None, "not reached")
            self._add(node, "overlap", detail, passed, f"nodes.{node}.overlap: false")
        if sharing:
            self._report("checking CUDA IPC")
            same = alike(await self._outputs(self._sound, ipc=True), expected)
            answers = await self._switch({})
            for name in sharing:
                sent = answers[name]["device_tensors_sent"]
                detail = f"{sent} tensors sent, {_WORDS[same]}" if sent else "sent no tensor that way"
                self._add(
                    f"worker {name}", "CUDA IPC", detail, same if sent else None, f"workers.{name}.cuda_ipc: false"
                )

    def _judge(self, node: str, key: str, path: str | bool, findings: Mapping[str, Any]) -> None:
        remedy = f"nodes.{node}.{key}: {_SWITCHED_OFF[key]}"
        if not (isinstance(path, str) and findings):
            self._add(node, path if isinstance(path, str) else key, "not reached" if path else "off", None, remedy)
            self._sound[node] += [key] * bool(path)
            return
        crashed = [f"{name}: {each['crash']}" for name, each in findings.items() if each["crash"]]
        if crashed:
            self._add(node, path, crashed[0], False, remedy)
            return
        name, worst = max(findings.items(), key=lambda pair: pair[1]["error"] / pair[1]["tolerance"])
        calls, passed = sum(each["calls"] for each in findings.values()), worst["error"] <= worst["tolerance"]
        detail = f"{calls} calls, worst error {worst['error']:.1e} of {worst['tolerance']:.0e} allowed, in {name}"
        self._add(node, path, detail, passed, remedy)
        self._sound[node] += [key] * passed

    def _add(self, place: str, path: str, detail: str, passed: bool | None, remedy: str) -> None:
        self._verdicts.append(Verdict(place, path, detail, passed, remedy))

    async def _switch(self, keys: Mapping[str, list[str]], compare: str = "", ipc: bool = False) -> dict[str, Any]:
        """Returns what the workers have found since the last switch."""
        # A request would be run again in the new worker, which takes no fast path and so finds nothing wrong.
        for worker in self._supervisor.health():
            if worker["restarts"]:
                raise StreamflowError(f"Worker {worker['name']!r} was lost in the last check named above.")
        return await self._supervisor.ask("checks", keys, compare, ipc)

    async def _outputs(self, keys: Mapping[str, list[str]], ipc: bool = False) -> list[Any]:
        """One request at a time, since rounding depends on the batch."""
        await self._switch(keys, ipc=ipc)
        try:
            return [await self._request(*example) for example in self._examples]
        except StreamflowError as error:
            if not self._supervisor.ready or (keys is self._sound and not ipc):
                raise
            return [str(error)]

    async def _request(self, task: str, inputs: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, list[Any]]:
        outputs = collections.defaultdict(list)
        async for name, value in await self._supervisor.open(task, {"seed": 0, **params}, inputs):
            outputs[name].append(value)
        return outputs
