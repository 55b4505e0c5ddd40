"""A trained judge in an RL run, as the reward or as a gate on it. Evaluation never meets it."""

from pathlib import Path

import numpy as np

from turnax.algos.trajectory import Trajectory
from turnax.experiments.arithmetic import on_devices
from turnax.experiments.config.schema import Config
from turnax.experiments.devices import Devices, replicate
from turnax.experiments.errors import UserError
from turnax.experiments.judge.quality import quality
from turnax.experiments.judge.verdicts import Reader, case_of
from turnax.experiments.models.model import Model
from turnax.experiments.models.weights import fingerprint
from turnax.experiments.rollout.summary import Metrics
from turnax.experiments.runs.folder import RunFolder
from turnax.experiments.runs.policies import trained_policy
from turnax.experiments.training.learner import Learner

CHANCE = "reward/judge"  # among an episode's metrics, where evaluation would drop it
_CUE = 32  # tokens, for the template to close a turn and open the next


class Judge:
    def __init__(self, config: Config, policy: Model, devices: Devices) -> None:
        assert config.rl.judge
        self._config = own = config.rl.judge
        run = RunFolder(Path(own.name))
        plan = run.config().plan
        if run.checkpoints().find(None) != ("judge", plan.get("judge") or None):
            raise UserError(f"rl.judge: {own.name} is not a finished run of algo=judge")
        model, variables = trained_policy(run)
        if not model.reads_like(policy):
            raise UserError(
                f"the judge {own.name} has another tokenizer or template than the policy"
            )
        self.checksum = int(fingerprint(variables)[:15], 16)
        self._chat, self._variables = model.chat, replicate(variables, devices)
        arch = on_devices(model, config, devices).arch
        self._learner = Learner(arch, devices, config.micro_batch_tokens)

    def score(self, episodes: Trajectory) -> Trajectory:
        """As training sees them. The verifier's verdicts stay in the original."""
        config, count = self._config, len(episodes.task)
        cases = [case_of(self._chat, episodes, i) for i in range(count)]
        reader = Reader(self._chat, self._learner, episodes.prefix, episodes.row_width + _CUE)
        chances = reader.chances(self._variables, cases)
        passed = (chances >= config.threshold) & episodes.valid
        last_turn = (
            np.arange(episodes.rewards.shape[1]) == np.maximum(episodes.num_turns - 1, 0)[:, None]
        )
        scored = episodes._replace(metrics=episodes.metrics | {CHANCE: chances.astype(np.float32)})
        if config.use == "reward":
            return scored._replace(
                rewards=(last_turn & passed[:, None]).astype(np.float32), success=passed
            )
        # Failing the gate never pays more than the reward would have.
        scored = scored._replace(success=episodes.success & passed)  # or replay would reward it
        refused = last_turn * np.minimum(episodes.returns, config.floor)[:, None]
        scored.metrics["reward/failed_gate/judge"] = (~passed).astype(np.float32)
        return scored._replace(
            rewards=np.where(passed[:, None], episodes.rewards, np.float32(refused))
        )

    def against_verifier(self, scored: Trajectory, original: Trajectory) -> Metrics:
        valid = original.valid
        return quality(
            scored.metrics[CHANCE][valid], original.success[valid], self._config.threshold
        )
