"""The model whose log-probs on the student's tokens an advantage gets as `teacher_logp`."""

import numpy as np

from turnax.experiments.config.schema import PolicyConfig
from turnax.experiments.core.errors import UserError
from turnax.experiments.inference.scoring import Rows, Scorer
from turnax.experiments.models.compute import on_devices
from turnax.experiments.models.weights import fingerprint
from turnax.experiments.runs.policies import load_pretrained
from turnax.experiments.training.context import TrainContext


class Teacher:
    def __init__(self, context: TrainContext) -> None:
        config, devices = context.config, context.devices
        if config.rl.teacher is None:
            raise UserError(
                "this advantage takes teacher_logp: name a model or a run in rl.teacher"
            )
        named = PolicyConfig(name=config.rl.teacher, revision=config.rl.teacher_revision)
        model, variables = load_pretrained(named)
        if model.chat.tokenizer.get_vocab() != context.model.chat.tokenizer.get_vocab():
            raise UserError(f"the teacher {named.name} has another tokenizer than the policy")
        if model.context_length < context.context_tokens:
            raise UserError(
                f"the teacher {named.name} reads at most {model.context_length} tokens, and an "
                f"episode may have {context.context_tokens}. Lower rollout.max_tokens."
            )
        self.checksum = int(fingerprint(variables)[:15], 16)
        self._variables = context.place(variables)
        arch = on_devices(model, config, devices).arch
        self._scorer = Scorer(arch, devices, config.micro_batch_tokens)

    def score(self, rows: Rows, temperature: float) -> np.ndarray:
        return self._scorer.score(self._variables, rows, temperature)
