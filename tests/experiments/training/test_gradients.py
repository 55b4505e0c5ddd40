"""Each named algorithm's updates on one fixed batch, against its paper's formulas in plain loops.

There are two steps of SGD. The second is off-policy, which is where the losses differ.
"""

import functools
import itertools
from math import comb

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.lax import stop_gradient

from support.models import relative_error
from support.runs import toy_config, trainer_and_state
from turnax.algos.algorithms import ALGORITHMS
from turnax.algos.policy.inputs import plain_sequences
from turnax.experiments.training.parts import preference_objective

GROUP, TURNS, TURN_TOKENS, RATE = 8, 3, 4, 0.3


def trainer_of(*overrides):
    sgd = "rl.optimizer=sgd", f"rl.learning_rate={RATE}", "rl.max_grad_norm=1e9", "rl.epochs=2"
    sizes = f"env.turns={TURNS}", f"rollout.max_turns={TURNS}", "rl.tasks=2", "devices=1"
    rate = f"rl.value_learning_rate={RATE}"
    return trainer_and_state(toy_config("Tallied", *sgd, *sizes, rate, *overrides))


@functools.cache
def fixed_episodes():
    """Two groups of episodes, with one to three turns and random rewards."""
    trainer, state = trainer_of("algo=gigpo")
    episodes = trainer.roll_out(state, [0, 1], 1)[1]
    rng = np.random.default_rng(0)
    turns = 1 + np.arange(2 * GROUP)[:, None] % TURNS
    is_played = np.arange(TURNS) < turns
    return episodes._replace(
        turn=np.where(episodes.turn < turns, episodes.turn, -1),
        rewards=is_played * rng.normal(size=is_played.shape).astype(np.float32),
        states=np.where(is_played, episodes.states, -1),
        success=np.isin(np.arange(2 * GROUP), [1, 4, 9]),
    )


# An advantage takes one group, and gives a value for each of its episodes or each of their turns.


def standardised(x, eps=1e-6):
    return (x - x.mean()) / (x.std(ddof=1) + eps) if len(x) > 1 else 0 * x


def to_go(rewards, gamma):
    later = [rewards[:, t:] @ gamma ** np.arange(TURNS - t) for t in range(TURNS)]
    return np.stack(later, axis=1)


def grpo(group):
    return standardised(group.returns)


def centred(group):
    return group.returns - group.returns.mean()


def rloo(group):
    return np.array([r - np.delete(group.returns, i).mean() for i, r in enumerate(group.returns)])


def passk(group):
    second, best = np.sort(group.returns)[-2:]
    return (group.returns == best) * (best - second) / (group.returns.std(ddof=1) + 1e-6)


def analytic_passk(group, k=4):
    failures = int((~group.success).sum())
    rate = 1 - comb(failures, k) / comb(GROUP, k)
    others_fail = comb(failures - 1, k - 1) / comb(GROUP - 1, k - 1)
    return (1 - rate - ~group.success * others_fail) / (np.sqrt(rate * (1 - rate)) + 1e-6)


def maxrl(group):
    rate = group.success.mean()
    return (group.success - rate) / (rate + 1e-6)


def by_turn(group):
    return np.stack([standardised(x, 1e-4) for x in to_go(group.rewards, 0.9).T], axis=1)


def gigpo(group):
    advantages = np.repeat(grpo(group)[:, None], TURNS, axis=1)
    for state in set(group.states.flat) - {-1}:
        alike = group.states == state
        advantages[alike] += standardised(to_go(group.rewards, 0.95)[alike])
    return advantages


def on_tokens(advantage, episodes):
    groups = np.arange(2 * GROUP).reshape(2, GROUP)
    values = np.concatenate([advantage(episodes.take(group)) for group in groups])
    values = np.broadcast_to(values.reshape(2 * GROUP, -1), episodes.rewards.shape)
    return np.take_along_axis(values, episodes.turn.clip(0), axis=1)


def gae(episodes, lam=0.95):
    """A new value head says 0 everywhere, so these are the critic's targets too."""
    advantages = np.zeros(episodes.turn.shape)
    for i, turn in enumerate(episodes.turn):
        later, later_turn = 0.0, None
        for place in np.flatnonzero(turn >= 0)[::-1]:
            reward = episodes.rewards[i, turn[place]] if turn[place] != later_turn else 0
            later, later_turn = reward + lam * later, turn[place]
            advantages[i, place] = later
    return advantages


# A loss takes the new and the old log-probs, the advantages and the mask, and gives one number.


def clip(ratio, a, low, high):
    return -jnp.minimum(ratio * a, ratio.clip(1 - low, 1 + high) * a)


def clipped(new, old, a, mask, high=0.2):
    return clip(jnp.exp(new - old), a, 0.2, high).mean(where=mask)


def dr_grpo(new, old, a, mask):
    total = clip(jnp.exp(new - old), a, 0.2, 0.2).sum(where=mask)
    return total / (len(mask) * TURNS * TURN_TOKENS)


def cispo(new, old, a, mask):
    return -(stop_gradient(jnp.exp(new - old).clip(max=5)) * a * new).mean(where=mask)


def gspo(new, old, a, mask):
    ratio = jnp.exp((new - old).mean(-1, where=mask))
    return clip(ratio, a.mean(-1, where=mask), 3e-4, 4e-4).mean()


def sapo(new, old, a, mask):
    tau = jnp.where(a > 0, 1.0, 1.05)
    gate = 4 / tau * jax.nn.sigmoid(tau * (jnp.exp(new - old) - 1))
    return -(gate * a).mean(-1, where=mask).mean()


def dppo(new, old, a, mask):
    is_trusted = jnp.sign(a) * (jnp.exp(new) - jnp.exp(old)) <= 0.001
    return -(is_trusted * stop_gradient(jnp.exp(new - old).clip(max=20)) * a * new).mean(where=mask)


PAPERS = {
    "grpo": (grpo, clipped),
    "rloo": (rloo, clipped),
    "grpo_passk": (passk, clipped),
    "analytic_passk": (analytic_passk, clipped),
    "maxrl": (maxrl, clipped),
    "turn_grpo": (by_turn, clipped),
    "gigpo": (gigpo, clipped),
    "dr_grpo": (centred, dr_grpo),
    "dapo": (grpo, functools.partial(clipped, high=0.28)),
    "cispo": (grpo, cispo),
    "gspo": (grpo, gspo),
    "sapo": (grpo, sapo),
    "dppo": (grpo, dppo),
}
# No token of a new policy is likely enough to move by DPPO's usual 0.15.
OPTIONS = {"dppo": ["algo.delta_low=0.001", "algo.delta_high=0.001"]}


@functools.partial(jax.jit, static_argnums=0)
def forward(model, variables, episodes):
    """Gives each token's log-prob, and the hidden state before it."""
    prefix, tokens = episodes
    whole = jnp.hstack([jnp.tile(prefix, (len(tokens), 1)), tokens])
    bound = model.bind(variables)
    hidden = bound.hidden_states(plain_sequences(whole))[0]
    hidden = jnp.roll(hidden, 1, axis=1)[:, len(prefix) :]
    every = jax.nn.log_softmax(bound.logits(hidden))
    return jnp.take_along_axis(every, tokens[..., None], axis=-1)[..., 0], hidden


def scores(trainer, variables):
    episodes = fixed_episodes()
    model = trainer.player.model.transformer
    return forward(model, {"params": variables["params"]}, (episodes.prefix, episodes.tokens))


def weights_of(state):
    return jax.tree.map(np.array, state.train.trained)


def turnax_change(trainer, state):
    before = weights_of(state)
    batch, _ = trainer.advantages(state, fixed_episodes())
    return optax.tree.sub(weights_of(trainer.update(state, batch, 1)[0]), before)


def plain_change(trainer, before, advantages, loss, critic=lambda variables, hidden: 0):
    old, mask = scores(trainer, before)[0], fixed_episodes().turn >= 0

    def total(variables):
        new, hidden = scores(trainer, variables)
        return loss(new, old, advantages, mask) + critic(variables, hidden)

    variables = before
    for _ in range(2):
        variables = optax.tree.add_scale(variables, -RATE, jax.grad(total)(variables))
    return optax.tree.sub(variables, before)


@functools.cache
def papers_change(name):
    trainer, state = trainer_of()
    advantage, loss = PAPERS[name]
    return plain_change(trainer, weights_of(state), on_tokens(advantage, fixed_episodes()), loss)


@pytest.mark.parametrize("name", PAPERS)
def test_an_algorithm_moves_the_weights_as_its_paper_says(name):
    change = turnax_change(*trainer_of(f"algo={name}", *OPTIONS.get(name, [])))
    assert relative_error(change, papers_change(name)) < 1e-4


def test_the_batch_tells_every_two_algorithms_apart():
    for pair in itertools.combinations(PAPERS, 2):
        assert relative_error(*map(papers_change, pair)) > 1e-2, pair


def test_ppo_trains_the_policy_on_whitened_gae_and_the_critic_on_its_returns():
    trainer, state = trainer_of("algo=ppo")
    returns, mask = gae(fixed_episodes()), fixed_episodes().turn >= 0
    advantages = (returns - returns[mask].mean()) / returns[mask].std(ddof=1)

    def critic(variables, hidden):
        unit = hidden / jnp.sqrt(jnp.square(hidden).mean(-1, keepdims=True) + 1e-6)
        values = unit @ variables["value_head"]["weight"] + variables["value_head"]["bias"]
        errors = jnp.square(values - returns), jnp.square(values.clip(-0.2, 0.2) - returns)
        return 0.5 * (jnp.maximum(*errors) / 2).mean(where=mask)

    expected = plain_change(trainer, weights_of(state), advantages, clipped, critic)
    change = turnax_change(trainer, state)
    assert all(relative_error(change[name], expected[name]) < 1e-4 for name in expected)


def whitened(x):
    sampled = x[fixed_episodes().turn >= 0]
    return (x - sampled.mean()) / sampled.std(ddof=1)


def test_reinforce_pp_takes_the_kl_to_the_reference_out_of_each_tokens_reward():
    options = "algo=reinforce_pp", "algo.kl_weight=0.5"
    trainer, state = trainer_of(*options)
    state = state.replace(reference=trainer_of(*options, "seed=1")[1].reference)
    episodes = fixed_episodes()
    kl = (episodes.logp - scores(trainer, state.reference)[0]) * (episodes.turn >= 0)
    returns = gae(episodes, lam=1) - 0.5 * np.cumsum(kl[:, ::-1], axis=1)[:, ::-1]
    assert np.abs(whitened(returns) - whitened(gae(episodes, lam=1))).max() > 0.01
    expected = plain_change(trainer, weights_of(state), whitened(returns), clipped)
    assert relative_error(turnax_change(trainer, state), expected) < 1e-4


def test_gdpo_standardises_each_term_apart_and_leaves_out_those_that_were_not_reported():
    trainer, state = trainer_of("algo=gdpo", "algo.weights={small: 1, large: 0.5}")
    small, large = np.random.default_rng(1).normal(size=(2, 2, GROUP)) * [[[0.1]], [[100]]]
    expected = np.array([standardised(x) for x in small])
    expected[0, 1:] += 0.5 * standardised(large[0, 1:])
    expected[1] += 0.5 * standardised(large[1])
    large[0, 0] = np.nan
    metrics = {"small": np.float32(small.ravel()), "large": np.float32(large.ravel())}
    episodes = fixed_episodes()._replace(metrics=metrics)
    expected = whitened(np.broadcast_to(expected.reshape(-1, 1), episodes.turn.shape))
    actual = trainer.advantages(state, episodes)[0].advantages
    np.testing.assert_allclose(actual, expected * (episodes.turn >= 0), atol=1e-4)


def test_distillation_pays_each_token_the_teachers_log_prob_less_the_students(tmp_path):
    teacher, taught = trainer_of("seed=1")
    teacher.save(taught, tmp_path / "teacher")
    trainer, state = trainer_of("algo=distill", f"rl.teacher={tmp_path / 'teacher'}")
    advantages = scores(teacher, weights_of(taught))[0] - fixed_episodes().logp
    expected = plain_change(trainer, weights_of(state), advantages, clipped)
    assert relative_error(turnax_change(trainer, state), expected) < 1e-4


@pytest.mark.parametrize(
    ("name", "weight"),
    [
        ("dpo", lambda t, turns: 1.0),
        ("dmpo", lambda t, turns: 0.7**t * (1 - 0.7 ** (turns - t)) / (1 - 0.7**turns)),
    ],
)
def test_a_preference_algorithm_weighs_each_turn_as_its_paper_says(name, weight):
    turn = fixed_episodes().turn
    weights = np.where(turn >= 0, weight(turn, turn.max(-1, keepdims=True) + 1), 0)
    loss = preference_objective(toy_config("Ascii", f"algo={name}").algo).pair_loss

    def turnax(x):
        sides = {"chosen_logratio": x[::2], "rejected_logratio": x[1::2]}
        return loss(**sides, chosen_turn=turn[::2], rejected_turn=turn[1::2])[0].sum()

    def plain(x):
        score = (weights * x).sum(-1)
        return -jax.nn.log_sigmoid(0.1 * (score[::2] - score[1::2])).sum()

    logratio = np.random.default_rng(0).normal(size=turn.shape).astype(np.float32)
    assert relative_error(jax.grad(turnax)(logratio), jax.grad(plain)(logratio)) < 1e-5


def test_no_algorithm_is_left_out():
    elsewhere = {"sft", "judge"}  # whose loss is the likelihood, which tests/algos checks
    elsewhere.add("score_centering")  # in test_centering.py
    alone = {"ppo", "reinforce_pp", "gdpo", "distill", "dpo", "dmpo"}  # each has a test above
    assert set(ALGORITHMS) == {*PAPERS, *alone, *elsewhere}
