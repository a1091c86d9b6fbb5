"""A folder that DVC works in, the project or a checkout of it, and the stage graph that DVC finds there."""

import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from dvc.exceptions import DvcException
from dvc.lock import LockError
from dvc.repo import Repo

from medreport.errors import MedreportError
from pipeline.devices import Devices
from pipeline.processes import Environment, Processes
from pipeline.state import read_settings

_TRAINING = "medreport stage train "
_BUSY = 30  # seconds to wait for DVC's locks: the stages of a killed flow take a moment to stop


@dataclass(frozen=True)
class Stage:
    name: str
    after: frozenset[str]  # every stage upstream of it
    experiment: str | None = None  # if it trains
    seed: str | None = None

    def __str__(self) -> str:
        return f"{self.experiment}-{self.seed}" if self.experiment else self.name


class Workspace:
    def __init__(self, folder: Path, processes: Processes, env: Environment | None = None) -> None:
        self.folder, self.processes, self.env = folder, processes, env or {}

    def stages(self) -> list[Stage]:
        """Each comes after those that it depends on."""
        with self._repo() as repo:
            graph, found = repo.index.graph, {}

            def visit(node: Any) -> Stage:
                if node not in found:
                    parents = [visit(each) for each in graph.successors(node) if self._ours(each)]
                    after = frozenset(name for parent in parents for name in (parent.name, *parent.after))
                    run = node.cmd.split()[-2:] if str(node.cmd).startswith(_TRAINING) else ()
                    found[node] = Stage(node.name, after, *run)
                return found[node]

            return sorted(map(visit, filter(self._ours, repo.index.stages)), key=lambda each: len(each.after))

    def stale(self, stages: Collection[Stage]) -> list[Stage]:
        """Those that `dvc status` lists, and those of `stages` that depend on them."""
        names = {stage.name for stage in stages}
        deadline = time.monotonic() + _BUSY
        while True:
            with self._repo() as repo:
                asked = [each for each in filter(self._ours, repo.index.stages) if each.name in names]
                try:
                    with repo.lock:
                        changed = {each.name for each in asked if each.status(check_updates=False)}
                    return [stage for stage in stages if changed & {stage.name, *stage.after}]
                except LockError as error:
                    if time.monotonic() > deadline:
                        raise MedreportError(f"Another DVC command is at work here: {error}") from None
            self.processes.pause(1)

    def inputs(self, name: str) -> dict[str, str]:
        """DVC's hash of each thing that a stage depends on."""
        with self._repo() as repo:
            (stage,) = (each for each in filter(self._ours, repo.index.stages) if each.name == name)
            return {each.def_path: str(each.get_hash().value) for each in stage.deps}

    def has_remote(self) -> bool:
        with self._repo() as repo:
            return bool(repo.config["core"].get("remote"))

    def prepare(self, most: int | None = None) -> Devices:
        """Has the plan stage check the settings, and then finds the devices that they ask for."""
        self.update([stage for stage in self.stages() if stage.name.startswith("plan@")], "plan")
        return Devices(read_settings(self.folder).get("hardware") or {}, most)

    def update(
        self,
        stages: Collection[Stage],
        name: str,
        *options: str,
        devices: Devices | None = None,
        out: IO[str] | None = None,
    ) -> None:
        """Runs, in order, those of `stages` that are stale."""
        if not (names := [stage.name for stage in self.stale(stages)]):
            return
        command = ["repro", "--single-item", *options, *names]
        if devices is None:
            return self.dvc(name, *command, out=out)
        with devices.take(self.processes.pause, training=False) as env:
            self.dvc(name, *command, env=env, out=out)

    def train(self, stage: Stage, devices: Devices, *options: str) -> None:
        with devices.take(self.processes.pause, training=True) as env:
            self.dvc(str(stage), "repro", "--single-item", *options, stage.name, env=env)

    def dvc(self, name: str, *args: str, env: Environment | None = None, out: IO[str] | None = None) -> None:
        self.python(name, "dvc", "--wait-for-lock", *args, env=env, out=out)

    def python(
        self, name: str, module: str, *args: str, env: Environment | None = None, out: IO[str] | None = None
    ) -> None:
        command = [sys.executable, "-P", "-m", module, *args]
        self.processes.run(name, command, self.folder, {**self.env, **(env or {})}, out)

    def _ours(self, stage: Any) -> bool:
        return (self.folder / "dvc.yaml").samefile(stage.path)

    @contextmanager
    def _repo(self) -> Iterator[Any]:
        read_settings(self.folder)  # for its clearer message
        try:
            with Repo(str(self.folder)) as repo:
                yield repo
        except DvcException as error:
            raise MedreportError(f"DVC cannot read the pipeline: {error}") from None
