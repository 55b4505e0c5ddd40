"""Experts and recurrences, in the engine and in the update, against plain sequences."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from support.families import FAMILIES
from support.models import random_variables, relative_error, write_model
from support.runs import player_and_weights, toy_config
from turnax.algos.batch import rows_of, trained_rows
from turnax.algos.objectives import Likelihood
from turnax.algos.optimizers import make_optimizer
from turnax.algos.packing.tree import TreePacking, pack_tree
from turnax.algos.policy.compute import ComputeConfig
from turnax.algos.policy.experts import routes_at
from turnax.algos.policy.inputs import plain_sequences
from turnax.algos.policy.transformer import Transformer
from turnax.algos.update import TrainState
from turnax.experiments import train
from turnax.experiments.core.placement import place
from turnax.experiments.inference.engine import Engine, GenerationRequest
from turnax.experiments.models.hf_config import read_architecture
from turnax.experiments.rollout.request import RolloutRequest
from turnax.experiments.training.learner import HostLearner

EXPERTS, HYBRID = (read_architecture(FAMILIES[x], "a test") for x in ("qwen3_moe", "qwen3_5_moe"))
HYBRID = dataclasses.replace(HYBRID, layers=2)
ACCELERATOR = {"batches_experts": True, "caches_rows": True, "tree_attention": "xla"}
PREFIX = np.arange(5, 12, dtype=np.int32)
LENGTH = 100


def weights_of(arch):
    """Decays are slow, so that a state which leaks would show many tokens later."""

    def slowed(path, x):
        return x - 3 if "A_log" in jax.tree_util.keystr(path) else x

    return jax.tree.map_with_path(slowed, random_variables(arch))


@functools.partial(jax.jit, static_argnums=0)
def plain(arch, variables, tokens):
    """The log-probs of `[rows, T]` tokens after the prefix, and the routes that predict them."""
    whole = jnp.hstack([jnp.broadcast_to(PREFIX, (len(tokens), len(PREFIX))), tokens])

    def alone(row):
        model = Transformer(arch).bind(variables)
        hidden, cache = model.hidden_states(plain_sequences(row[None]))
        before = jnp.arange(len(PREFIX) - 1, len(row) - 1)
        logp = jax.nn.log_softmax(model.logits(hidden[0]))[before, row[len(PREFIX) :]]
        return logp, routes_at(cache, before)

    return jax.lax.map(alone, whole)


def branching_rows():
    """Groups share starts that end inside a block, at its end, and nowhere."""
    rng = np.random.default_rng(0)
    shared = np.repeat(rng.integers(320, size=(2, LENGTH)), 4, axis=0)
    is_own = np.arange(LENGTH) >= np.array([100, 64, 70, 33, 100, 100, 1, 96])[:, None]
    tokens = np.where(is_own, rng.integers(320, size=shared.shape), shared).astype(np.int32)
    length = np.array([100, 90, 97, 40, 66, 66, 20, 99])[:, None]
    is_trained = (np.arange(LENGTH) % 5 > 1) & (np.arange(LENGTH) < length)
    return trained_rows(PREFIX, tokens, np.where(is_trained, 0, -1).astype(np.int32))


def sgd_step(learner, variables, rows, shard=False):
    sgd = make_optimizer(optax.sgd, 1.0, 1e9)
    state = TrainState(variables, {}, sgd.transformation().init(variables))
    state = place(jax.tree.map(np.array, state), learner.devices, shard)
    after, metrics = learner.update(state, rows, Likelihood(), sgd)
    return jax.tree.map(np.subtract, variables, after.trained), metrics


@pytest.mark.parametrize(
    ("packing", "devices", "compute"),
    [("tree", 1, {}), ("flat", 1, {"unroll": True}), ("tree", 2, ACCELERATOR)],
    ids=["tree", "flat", "sharded as on an accelerator"],
)
def test_no_row_changes_its_neighbours_log_probs_or_gradient(packing, devices, compute):
    rows, variables = branching_rows(), weights_of(HYBRID)

    def loss(variables):
        return -plain(HYBRID, variables, rows.tokens)[0].mean(where=rows.targets.mask)

    model = Transformer(HYBRID, ComputeConfig(**compute))
    learner = HostLearner(model, tuple(jax.devices()[:devices]), 256, packing)
    grads, metrics = sgd_step(learner, variables, rows, shard=devices > 1)
    assert metrics["loss"] == pytest.approx(float(loss(variables)), rel=1e-5)
    assert relative_error(grads, jax.grad(loss)(variables)) < 1e-4


def test_a_recurrence_shares_whole_blocks_and_refuses_a_tree_that_branches_inside_one():
    rows = branching_rows()

    def packed(**choices):
        packing = TreePacking(1024, 32, **choices)
        return pack_tree(rows.tokens, rows.targets.mask, packing).micro_batch(0)

    assert (
        packed(whole_blocks=True).parents >= 0
    ).sum() == 9  # and 3 roots, where the rows have 22
    with pytest.raises(ValueError, match="branches inside"):
        jax.eval_shape(
            Transformer(HYBRID).bind(weights_of(HYBRID)).hidden_states, packed().inputs()
        )


class Sampler:
    def __init__(self, arch, devices=1, **compute):
        self.arch, self.variables = arch, weights_of(arch)
        own = tuple(jax.devices()[:devices])
        self.engine = Engine(Transformer(arch, ComputeConfig(**compute)), PREFIX, 4, LENGTH, own)
        self.engine.open(place(self.variables, own, shard=devices > 1))
        self.rng = np.random.default_rng(0)

    def turns(self, contexts, should_stop=None):
        """Samples after each row's context, checks it, and returns the contexts with the turns."""
        requests = {
            row: GenerationRequest(6, 1.0, should_stop, with_routes=True) for row in contexts
        }
        for row, context in contexts.items():
            self.engine.add(row, requests[row], context, self.rng.random(6))
        while self.engine.running:
            self.engine.step(())
        for row, request in requests.items():
            whole = [*contexts[row], *request.tokens]
            padded = np.pad(whole, (0, LENGTH - len(whole)))[None]
            logp, routes = (x[0, : len(whole)] for x in plain(self.arch, self.variables, padded))
            np.testing.assert_allclose(request.logp, logp[len(contexts[row]) :], atol=1e-4)
            np.testing.assert_array_equal(request.details["routes"], routes[1:])
        return {row: [*contexts[row], *request.tokens] for row, request in requests.items()}


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        (EXPERTS, {}),
        (HYBRID, {}),
        (HYBRID, ACCELERATOR | {"devices": 2, "gathers_once": True}),
    ],
    ids=["experts", "recurrent", "sharded as on an accelerator"],
)
def test_the_sampler_is_right_over_turns_and_after_a_branch_a_rewrite_and_a_stop(arch, options):
    sampler = Sampler(arch, **options)
    cache = sampler.engine.cache
    contexts = sampler.turns({0: [1, 2, 3], 1: [1, 2, 3], 2: [9], 3: list(range(40))})
    contexts |= sampler.turns({row: [*contexts[row], 7, 8] for row in (0, 2)})  # the others wait
    contexts |= sampler.turns({row: [*contexts[row], 5] for row in (1, 3)})

    before = cache.computed_tokens
    cache.branch([1], [0], [cache.length[0]])
    sampler.turns({1: [*contexts[0], 4]})
    assert cache.computed_tokens - before == 7  # and so not the branch's first tokens
    cache.branch([1], [0], [4])
    sampler.turns({1: [*contexts[0][:4], 4, 4]})

    rewritten = {3: [*contexts[3][:20], 300, 301]}
    cache.rewind(rewritten)
    stopped = sampler.turns(rewritten, should_stop=lambda tokens: len(tokens) == 2)
    sampler.turns({3: [*stopped[3], 6]})


def test_a_recurrence_is_given_no_draft_to_take_back():
    large = {name: dataclasses.replace(x, width=2**15) for name, x in enumerate([EXPERTS, HYBRID])}
    engines = [
        Engine(Transformer(x), PREFIX, 1, 8, tuple(jax.devices()[:1])) for x in large.values()
    ]
    assert [engine.runner.may_draft for engine in engines] == [True, False]


@pytest.mark.parametrize("packing", ["tree", "flat"])
def test_the_update_uses_the_experts_that_it_is_given_and_counts_those_it_would_not_choose(packing):
    rows, variables = branching_rows(), weights_of(EXPERTS)
    learner = HostLearner(Transformer(EXPERTS), tuple(jax.devices()[:1]), 256, packing)
    logp, routes = map(np.array, plain(EXPERTS, variables, rows.tokens))
    assert (routes[:, :, 1] == -1).all()  # the dense layer

    def step(routes):
        given = rows._replace(targets=rows.targets._replace(details={"routes": routes}))
        return sgd_step(learner, variables, given)[1]

    same = step(routes[..., ::-1])
    assert same["rerouted_frac"] == 0
    assert same["loss"] == pytest.approx(-logp.mean(where=rows.targets.mask), rel=1e-5)

    routes[:, :, 2] = (routes[:, :, 2] + 1) % 8  # the last of the two layers with experts

    def alone(row):
        model, whole = Transformer(EXPERTS).bind(variables), np.append(PREFIX, rows.tokens[row])
        forced = np.pad(routes[row, 1:], [(len(PREFIX), 1), (0, 0), (0, 0)], constant_values=-1)
        hidden, _ = model.hidden_states(plain_sequences(whole[None])._replace(routes=forced[None]))
        return jax.nn.log_softmax(model.logits(hidden))[0, len(PREFIX) - 1 : -1]

    expected = np.take_along_axis(np.stack([*map(alone, range(8))]), rows.tokens[..., None], -1)
    moved = step(routes)
    assert moved["rerouted_frac"] == pytest.approx(0.5)
    assert moved["loss"] == pytest.approx(-expected[..., 0].mean(where=rows.targets.mask), rel=1e-5)
    assert moved["loss"] != pytest.approx(same["loss"], rel=1e-4)


def test_no_token_is_dropped_when_all_choose_the_same_experts():
    variables, tokens = weights_of(EXPERTS), np.arange(90)[None]
    inputs = plain_sequences(tokens)._replace(routes=np.broadcast_to([7, 0, 3], (1, 90, 3, 3)))
    through_all = ComputeConfig(batches_experts=True, is_decoding=True)
    expected, *by_tiles = (
        Transformer(EXPERTS, compute).bind(variables).hidden_states(inputs)[0]
        for compute in (through_all, ComputeConfig(), ComputeConfig(batches_experts=True))
    )
    assert all(relative_error(own, expected) < 1e-5 for own in by_tiles)


def test_a_rollout_has_the_routes_of_every_turn_and_observation(tmp_path):
    folder = write_model(tmp_path, family=FAMILIES["qwen3_moe"])
    player, variables = player_and_weights(toy_config("Ascii", f"policy={folder}", "devices=2"))
    episodes = player.roll_out(variables, RolloutRequest("train", np.arange(2), 4, 1.0, (0,)))
    places = np.arange(episodes.tokens.shape[1])
    last = np.max(places * (episodes.turn >= 0), -1, keepdims=True)
    assert episodes.num_turns.max() > 1
    is_routed = episodes.details["routes"][:, :, 0, 0] >= 0
    np.testing.assert_array_equal(is_routed, (places > 0) & (places <= last))

    learner = HostLearner(player.model.transformer, player.devices, None)
    rows = rows_of(episodes, details=episodes.details)
    np.testing.assert_allclose(learner.score(variables, rows), episodes.logp, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        ("shard=true", "rl.kl_coef=0.1", "rl.minibatches=2", "sft.steps=0"),
        ("policy.lora_rank=2", "shard=true", "precision=bfloat16", "rollout.history=1"),
        ("rl.lag=1", "algo=score_centering", "rl.optimizer=muon"),
    ],
    ids=["all weights", "LoRA", "lagged"],
)
def test_a_model_with_experts_and_a_recurrence_trains(tmp_path, keys):
    folder = write_model(tmp_path / "model", family=FAMILIES["qwen3_5_moe"])
    config = toy_config("Ascii", f"policy={folder}", "devices=2", "rl.learning_rate=1e-4", *keys)
    first = train(config, tmp_path / "run", progress=False)[1]
    assert first["analysis/logp_gap/mean"] < (0.05 if "precision=bfloat16" in keys else 1e-3)
    assert first["train/rerouted_frac"] < 0.1
    assert first["train/grad_norm"] > 0
