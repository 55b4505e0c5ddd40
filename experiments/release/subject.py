"""What `turnax eval` is pointed at, a run or a config, and the policies that can be named in it."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from turnax.experiments.config import loading
from turnax.experiments.config.schema import Config, PolicyConfig
from turnax.experiments.devices import choose_devices
from turnax.experiments.errors import UserError, suggestion
from turnax.experiments.models.endpoint import named_client
from turnax.experiments.release.candidate import Candidate, Demonstrator
from turnax.experiments.release.endpoint import Endpoint
from turnax.experiments.release.local import Local
from turnax.experiments.rollout.environments import TaskEnv
from turnax.experiments.rollout.sources import Setting, open_setting
from turnax.experiments.runs import policies
from turnax.experiments.runs.checkpoints import BEST
from turnax.experiments.runs.folder import RunFolder

BASE = "base"
_CHECKPOINT = re.compile(r"(sft|preference|rl|judge)-\d+")
_READ = "eval", "checklist", "gate", "endpoint", "env", "harness", "rollout", "devices", "precision"


@dataclasses.dataclass(frozen=True)
class Named:
    """A policy that is known to exist, and is loaded only when it is needed."""

    name: str  # equal for equal policies, and fit to be stored
    load: Callable[[], Candidate]
    start: "Named | None" = None  # the model that its training began with


class Subject:
    def __init__(
        self, source: str | Path, file: str | Path | None, overrides: Iterable[str]
    ) -> None:
        changes = loading.read_changes(Path(file) if file else None, overrides)
        is_config = not Path(source).is_dir() and (
            str(source) in loading.PRESETS or Path(source).suffix.lower() in (".yaml", ".yml")
        )
        self.run = None if is_config else RunFolder(Path(source))
        stored = self.run.config() if self.run else loading.load_config(source)
        self.config: Config = loading.from_dict(
            loading.merge(loading.to_dict(stored) | {"devices": None}, changes)
        )
        self.changes = loading.flatten(changes)
        if fixed := [key for key in self.changes if key.split(".")[0] not in _READ]:
            raise UserError(f"{fixed[0]} has no effect here. Evaluation reads {', '.join(_READ)}.")
        choose_devices(self.config.devices)  # before anything starts JAX
        self._source = source

    @functools.cached_property
    def setting(self) -> Setting:
        if (setting := open_setting(self.config)) is None:
            raise UserError(f"{self._source} has no environment. Name one, as in env=game.")
        return setting

    def find(self, name: str | None) -> Named:
        """By default the run's latest checkpoint, or the config's policy."""
        if self.run and (name is None or name in (BASE, BEST) or _CHECKPOINT.fullmatch(name)):
            return self._checkpoint(self.run, name)
        if name is None or name == BASE:
            return Named(BASE, self._starting_policy)
        if client := named_client(name, self.config.endpoint):
            endpoint = Endpoint(client, self.config.rollout)
            return Named(name.partition("?")[0], lambda: endpoint)
        scripts = self._env.demonstrators if self._env else []
        if name in scripts:
            return Named(name, functools.partial(Demonstrator, name))
        place, _, revision = (name, "", "") if Path(name).exists() else name.partition("@")
        if (run := RunFolder(Path(place))).is_run:
            return self._checkpoint(run, revision or None)
        if not (place and (Path(place).is_dir() or "/" in place)):
            raise UserError(
                f"there is no policy {name!r}: name a checkpoint, a run or model folder, a Hub id, "
                f"MODEL@URL or a demonstrator. {suggestion(name, [BASE, BEST, *scripts])}"
            )
        policy = PolicyConfig(name=place, revision=revision or None)
        local = Local(*policies.load_policy(policy), self.config)  # only loading can check it
        return Named(name, lambda: local)

    @property
    def _env(self) -> TaskEnv | None:
        return self.setting if self.config.env and isinstance(self.setting, TaskEnv) else None

    def _starting_policy(self) -> Candidate:
        return Local(*policies.starting_policy(self.config, self._env), self.config)

    def _checkpoint(self, run: RunFolder, name: str | None) -> Named:
        checkpoints, first = run.checkpoints(), f"{next(iter(run.config().plan))}-0"
        is_own = self.run is not None and run.path.resolve() == self.run.path.resolve()

        def named(at: str, start: Named | None) -> Named:
            def load() -> Candidate:
                return Local(*policies.trained_policy(run, at), self.config)

            return Named(at if is_own else f"{run.path}@{at}", load, start)

        at = str(checkpoints.find(first if name == BASE else name))
        kept = first in map(str, checkpoints.positions())
        return named(at, named(first, None) if kept and at != first else None)
