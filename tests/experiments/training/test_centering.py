"""The sampler's likeliest tokens, from each kind of rollout to the update's gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from support.models import plain_logits, relative_error
from support.runs import JAX_ENVS, jax_config, reproducible, toy_config, trainer_and_state
from turnax import algos
from turnax.algos.batch import rows_of
from turnax.algos.optimizers import make_optimizer
from turnax.algos.update import TrainState
from turnax.experiments import load_config, train
from turnax.experiments.training.learner import HostLearner
from turnax.experiments.training.stage import copy_weights

CENTERED = "algo=score_centering", "rl.top_tokens=3", "rl.temperature=0.7", "rl.tasks=4"
CONFIGS = {
    "hosted": lambda: toy_config("Ascii", *CENTERED),
    "compiled": lambda: jax_config(*CENTERED),
}


def sampled(kind):
    trainer, state = trainer_and_state(CONFIGS[kind]())
    return trainer, state.train.variables, trainer.groups(state, np.arange(4), jax.random.key(0))


def all_logp(arch, variables, episodes):
    """The distribution from which each token was drawn."""

    def row(tokens):
        logits = plain_logits(arch, variables, jnp.concatenate([episodes.prefix, tokens]))
        return jnp.roll(jax.nn.log_softmax(logits / 0.7), 1, 0)[len(episodes.prefix) :]

    return jax.vmap(row)(episodes.tokens)


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_rollout_reports_the_likeliest_tokens_at_each_that_it_samples(kind):
    trainer, variables, episodes = sampled(kind)
    logp, ids = jax.lax.top_k(all_logp(trainer.player.model.arch, variables, episodes), 3)
    is_sampled = episodes.turn >= 0
    np.testing.assert_allclose(
        episodes.details["top_logp"][is_sampled], logp[is_sampled], atol=1e-4
    )
    assert (episodes.details["top_ids"] == ids)[is_sampled].mean() > 0.99
    assert (episodes.details["top_ids"][~is_sampled] == -1).all()


@pytest.mark.parametrize("packing", ["tree", "flat"])
def test_the_gradient_is_that_of_whole_distributions_after_the_weights_have_moved(packing):
    trainer, variables, episodes = sampled("hosted")
    player, rng = trainer.player, np.random.default_rng(0)
    moved = jax.tree.map(lambda x: x + 0.05 * rng.standard_normal(x.shape, np.float32), variables)
    advantages = rng.standard_normal(episodes.logp.shape, np.float32)
    mask = episodes.trained & (rng.random(advantages.shape) < 0.8)

    def plain(variables):
        logp = all_logp(player.model.arch, variables, episodes)
        chosen = jnp.take_along_axis(logp, episodes.tokens[..., None], -1)[..., 0]
        top_logp = jnp.take_along_axis(logp, episodes.details["top_ids"], -1)
        top = top_logp, episodes.details["top_logp"]
        return algos.centered_loss(chosen, episodes.logp, advantages, *top).mean(where=mask)

    targets = {"advantages": advantages, "old_logp": episodes.logp, "sampler_logp": episodes.logp}
    rows = rows_of(episodes, mask, details=episodes.details, **targets)
    learner = HostLearner(player.model.transformer, player.devices, 128, packing)
    sgd = make_optimizer(optax.sgd, 1.0, 1e9)
    state = TrainState(copy_weights(moved), {}, sgd.transformation().init(moved))
    after, metrics = learner.update(state, rows, trainer.parts.update_rule.objective, sgd, 0.7)
    assert 0 < metrics["clip_frac"] < 1
    step = jax.tree.map(np.subtract, moved, after.trained)
    assert relative_error(step, jax.grad(plain)(moved)) < 1e-4


def test_a_lagged_run_with_replay_resumes_and_adds_no_second_correction(tmp_path):
    keys = *CENTERED, "rl.lag=1", "replay.episodes=8", "eval.every=0"
    rows = train(toy_config("Ascii", *keys, "steps=3"), tmp_path / "whole", progress=False)
    assert "train/importance_weight" not in rows[-1]
    for steps in (2, 3):
        train(toy_config("Ascii", *keys, f"steps={steps}"), tmp_path / "cut", progress=False)
    assert reproducible(tmp_path / "cut")[3:] == reproducible(tmp_path / "whole")[3:]


def test_compiled_steps_equal_the_hosts(tmp_path, guesser):
    keys = *CENTERED, "rl.minibatches=2", "steps=2", "rl.learning_rate=0.003"
    source = {"env": f"{JAX_ENVS}:Corridor", "policy": str(guesser), "devices": 1}
    whole, apart = (
        train(load_config(source, [*keys, f"compile={how}"]), tmp_path / how, progress=False)[-1]
        for how in ("steps", "rollouts")
    )
    assert whole["train/grad_norm"] == pytest.approx(apart["train/grad_norm"], rel=1e-3)
    assert whole["train/grad_norm"] > 0
