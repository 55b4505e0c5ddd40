"""The packed, shared, pmapped update against a plain computation of the same loss."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import struct
from jax.sharding import Mesh, PartitionSpec
from jax.tree_util import Partial

from support.models import (
    ARCH,
    MODEL,
    SIZES,
    SMALL_TILES,
    llama,
    plain_logp,
    random_variables,
    relative_error,
)
from turnax import algos
from turnax.algos.batch import Rows, trained_rows
from turnax.algos.objectives import Likelihood, PolicyGradient, Preference
from turnax.algos.optimizers import lasting_state, make_optimizer
from turnax.algos.packing.flat import Flat
from turnax.algos.policy.attention import LayerType
from turnax.algos.policy.compute import ComputeConfig
from turnax.algos.policy.inputs import plain_sequences
from turnax.algos.policy.sharding import AXIS
from turnax.algos.policy.transformer import Transformer
from turnax.algos.preferences import dpo_loss_of_turns
from turnax.algos.reductions import REDUCTIONS
from turnax.algos.update import TrainState, gradient
from turnax.experiments.core.placement import bytes_per_device, on_host, place
from turnax.experiments.core.plugins import parameters
from turnax.experiments.inference import scoring
from turnax.experiments.models.weights import by_layer
from turnax.experiments.runs.policies import split_weights
from turnax.experiments.training.learner import HostLearner

TEMPERATURE = 0.7
WIDTH = 80


@pytest.fixture(params=["tree", "flat"], autouse=True)
def packing(request, monkeypatch):
    monkeypatch.setattr(scoring, "choose_packing", lambda *_: request.param)
    return request.param


def adamw(learning_rate, weight_decay=0.0, max_grad_norm=1.0, b1=0.9):
    options = {"weight_decay": weight_decay, "b1": b1, "b2": 0.99}
    return make_optimizer(optax.adamw, learning_rate, max_grad_norm, **options)


def make_rows(prefix=5):
    """Four groups of four, which share a prompt and sometimes more, with uneven lengths."""
    rng = np.random.default_rng(0)
    own = np.arange(WIDTH) >= rng.integers(6, 30, (16, 1))
    shared = np.repeat(rng.integers(50, size=(4, WIDTH)), 4, axis=0)
    tokens = np.where(own, rng.integers(50, size=(16, WIDTH)), shared).astype(np.int32)
    length = rng.integers(8, WIDTH + 1, (16, 1))
    length[2:4], length[5] = 0, WIDTH
    spoken = (np.arange(WIDTH) % 10 >= 6) & (np.arange(WIDTH) < length)
    old, ref, advantages = rng.normal([[[-4]], [[-4]], [[0]]], 0.5, (3, 16, WIDTH)).astype(
        np.float32
    )
    turn = np.where(spoken, np.arange(WIDTH) // 10, -1).astype(np.int32)
    prefix = rng.integers(50, size=prefix).astype(np.int32)
    return trained_rows(prefix, tokens, turn, old_logp=old, ref_logp=ref, advantages=advantages)


def as_part(function, **options):
    def call(**offered):
        return function(
            **{k: offered[k] for k in parameters(function).keys() & offered.keys()}, **options
        ), {}

    return Partial(call)


def policy_gradient(loss, mode, **options):
    def plain(logp, t):
        per_token = loss(logp, t.old_logp, t.advantages, t.mask)
        per_token += 0.1 * algos.kl_penalty(logp, t.ref_logp)
        return algos.aggregate(per_token, t.mask, mode=mode, **options)

    return PolicyGradient(as_part(loss), as_part(REDUCTIONS[mode], **options), kl_coef=0.1), plain


def clipped(logp, old_logp, advantages, mask):
    return algos.clipped_loss(logp, old_logp, advantages)


def cispo(logp, old_logp, advantages, mask):
    return algos.cispo_loss(logp, old_logp, advantages, weight_max=1.5)


def dppo(logp, old_logp, advantages, mask):
    return algos.dppo_loss(logp, old_logp, advantages, delta_low=0.01, delta_high=0.01)


def preference(loss):
    def plain(logp, t):
        logratio = logp - t.ref_logp
        per_pair = loss(logratio[::2], logratio[1::2], t.turn[::2], t.turn[1::2])
        return per_pair.mean(where=t.mask[::2].any(-1))

    return Preference(as_part(loss)), plain


OBJECTIVES = {
    "cispo": policy_gradient(cispo, "seq-mean-token-sum"),
    "gspo": policy_gradient(algos.gspo_loss, "seq-mean-token-mean"),
    "dpo": preference(dpo_loss_of_turns),
    "dmpo": preference(algos.dmpo_loss),
    "sapo": policy_gradient(
        lambda logp, old_logp, advantages, mask: algos.sapo_loss(logp, old_logp, advantages),
        "seq-mean-token-mean",
    ),
    "dppo": policy_gradient(dppo, "token-mean"),
    "sft": (Likelihood(), lambda logp, t: -logp.mean(where=t.mask)),
    "grpo": policy_gradient(clipped, "token-mean"),
    "seq-mean": policy_gradient(clipped, "seq-mean-token-mean"),
    "sum-norm": policy_gradient(clipped, "seq-mean-token-sum-norm", norm_length=9.0),
}


@struct.dataclass
class Chosen(Likelihood):
    """Whichever objective `index` names, so that one compilation serves them all."""

    sums_over_tokens = False
    index: int = 0

    def loss(self, logp, targets):
        ratios = [objective.loss(logp, targets) for objective, _ in OBJECTIVES.values()]
        return tuple(jnp.stack(parts)[self.index] for parts in zip(*ratios, strict=True))


@struct.dataclass
class ChosenInPairs(Chosen):
    rows_per_example = 2


@functools.cache
def pmapped_gradient(model, devices):
    return jax.pmap(
        functools.partial(gradient, model), AXIS, in_axes=(None, 0, None), out_axes=None
    )


def packed_gradient(rows, name, devices=1, micro_batch=160, model=MODEL, rows_per_example=2):
    learner = HostLearner(model, tuple(jax.devices()[:devices]), micro_batch)
    batch = learner.batch(rows, TEMPERATURE, rows_per_example)
    assert isinstance(batch.packed.micro_batches, Flat) == (scoring.choose_packing() == "flat")
    state = TrainState(*split_weights(random_variables(model.arch)), None)
    objective = Chosen([*OBJECTIVES].index(name))
    grads, metrics = pmapped_gradient(model, devices)(state, batch, objective)
    return grads, metrics["loss"], int(batch.packed.count.max())


@functools.cache
def plain_scores(arch, prefix):
    rows, (trained, frozen) = make_rows(prefix), split_weights(random_variables(arch))
    logp = jax.jit(lambda t: plain_logp(arch, frozen | t, rows.prefix, rows.tokens, TEMPERATURE))
    return jax.vjp(logp, trained)


def plain_gradient(name, arch=ARCH, prefix=5):
    logp, backward = plain_scores(arch, prefix)
    loss, d_logp = jax.value_and_grad(OBJECTIVES[name][1])(logp, make_rows(prefix).targets)
    return backward(d_logp)[0], loss


@pytest.mark.parametrize("name", OBJECTIVES)
@pytest.mark.parametrize(
    ("devices", "micro_batch", "parts"), [(1, 1280, 1), (1, 160, 4), (2, 160, 2), (4, 160, 1)]
)
def test_devices_and_micro_batches_give_the_plain_gradient(name, devices, micro_batch, parts):
    grads, loss, used = packed_gradient(make_rows(), name, devices, micro_batch)
    expected, expected_loss = plain_gradient(name)
    assert used == 1 if micro_batch == 1280 else used >= parts
    assert relative_error(grads, expected) < 1e-5
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)


@pytest.mark.parametrize("name", ["gspo", "seq-mean", "grpo"])
def test_an_episode_split_over_rows_and_micro_batches_counts_once(name):
    def joined(x):
        return x.reshape(4, 4 * WIDTH)

    rows = make_rows()
    targets = jax.tree.map(joined, rows.targets)
    rows = Rows(rows.prefix, joined(rows.tokens), targets, np.ones(4, bool), rows_per_episode=4)
    grads, loss, used = packed_gradient(rows, name, devices=2, micro_batch=96, rows_per_example=1)
    logp, backward = plain_scores(ARCH, 5)
    expected, d_logp = jax.value_and_grad(lambda x: OBJECTIVES[name][1](joined(x), targets))(logp)
    assert used > 2  # more than a device's episodes
    assert relative_error(grads, backward(d_logp)[0]) < 1e-5
    np.testing.assert_allclose(loss, expected, rtol=1e-5)
    assert (relative_error(grads, plain_gradient(name)[0]) > 0.1) == (name != "grpo")


@pytest.mark.parametrize(
    ("devices", "micro_batch", "split"), [(1, 1024, 1), (4, 96, 1), (2, 96, 4)]
)
@pytest.mark.slow
def test_the_critic_the_entropy_and_importance_weights_give_the_plain_gradient(
    devices, micro_batch, split
):
    rows, rng = make_rows(), np.random.default_rng(1)
    noise = rng.normal(size=(3, 16, WIDTH)).astype(np.float32)
    t = rows.targets._replace(old_values=noise[0], returns=noise[1], sampler_logp=noise[2] - 4)
    head = {"weight": rng.normal(0, 0.2, ARCH.width).astype(np.float32), "bias": np.float32(0.1)}
    variables = random_variables(ARCH) | {"value_head": head}

    def plain(variables):
        model = MODEL.bind(variables)
        tokens = jnp.hstack([jnp.tile(rows.prefix, (16, 1)), rows.tokens])
        hidden = model.hidden_states(plain_sequences(tokens))[0][:, 4:-1]
        every = jax.nn.log_softmax(model.logits(hidden) / TEMPERATURE)
        logp = jnp.take_along_axis(every, rows.tokens[..., None], -1)[..., 0]
        unit = hidden / jnp.sqrt(jnp.square(hidden).mean(-1, keepdims=True) + 1e-6)
        values = unit @ variables["value_head"]["weight"] + variables["value_head"]["bias"]
        loss = clipped(logp, t.old_logp, t.advantages, t.mask) * np.exp(
            t.old_logp - t.sampler_logp
        ).clip(max=2)
        loss += 0.3 * (jnp.exp(every) * every).sum(-1) + 0.5 * algos.value_loss(
            values, t.old_values, t.returns
        )
        return loss.mean(where=t.mask)

    objective = OBJECTIVES["grpo"][0].replace(
        kl_coef=0.0, entropy_coef=0.3, trains_entropy=True, importance_cap=2.0
    )
    tokens, targets = jax.tree.map(lambda x: x.reshape(16 // split, -1), (rows.tokens, t))
    joined = Rows(rows.prefix, tokens, targets, np.ones(len(tokens), bool), split)
    batch = HostLearner(MODEL, tuple(jax.devices()[:devices]), micro_batch).batch(
        joined, TEMPERATURE
    )
    grads, _ = pmapped_gradient(MODEL, devices)(TrainState(variables, {}, None), batch, objective)
    expected = jax.jit(jax.grad(plain))(variables)
    assert all(relative_error(grads[name], expected[name]) < 1e-5 for name in variables)


def test_lora_without_a_prefix_gives_the_plain_gradient():
    arch = dataclasses.replace(ARCH, lora_rank=2, lora_scale=0.5, tied_embeddings=False)
    grads, _, _ = packed_gradient(make_rows(prefix=0), "grpo", model=Transformer(arch, SMALL_TILES))
    assert list(grads) == ["lora"]
    assert relative_error(grads, plain_gradient("grpo", arch, prefix=0)[0]) < 1e-5


@pytest.mark.parametrize("rank", [0, 2])
def test_rounded_copies_and_results_give_a_float32_gradient_that_is_near_the_plain_one(rank):
    arch = dataclasses.replace(ARCH, lora_rank=rank)
    how = ComputeConfig("bfloat16", tile=16, tree_attention="xla", keeps_rounded=True)
    grads, _, _ = packed_gradient(make_rows(), "grpo", model=Transformer(arch, how))
    assert 1e-4 < relative_error(grads, plain_gradient("grpo", arch)[0]) < 0.1
    for stack in jax.tree.leaves(grads):
        assert stack.ndim < 3 or (stack != stack.astype("bfloat16")).mean() > 0.5


@pytest.mark.parametrize("how", [{}, {"tree_attention": "xla"}, {"unroll": True}], ids=str)
@pytest.mark.slow
def test_sliding_windows_and_any_way_to_compute_them_give_the_plain_gradient(how):
    arch = llama(*SIZES, layer_types=(LayerType(window=9), LayerType(rope_theta=None)))
    model = Transformer(arch, ComputeConfig(tile=16, spare_bytes=1, **how))
    rows = make_rows()._replace(most_trained=8)  # which some rows exceed
    grads, _, _ = packed_gradient(rows, "grpo", model=model)
    assert relative_error(grads, plain_gradient("grpo", arch)[0]) < 1e-5
    assert relative_error(grads, plain_gradient("grpo")[0]) > 0.1


@pytest.mark.parametrize("name", OBJECTIVES)
def test_sharded_weights_give_the_plain_gradient(name):
    devices, sgd = tuple(jax.devices()), make_optimizer(optax.sgd, 1.0, 1e9, momentum=0.5)
    variables = random_variables(ARCH)
    state = place(TrainState(variables, {}, sgd.transformation().init(variables)), devices, True)
    objective = ChosenInPairs([*OBJECTIVES].index(name))
    after, _ = HostLearner(MODEL, devices, 160).update(
        state, make_rows(), objective, sgd, TEMPERATURE
    )
    assert relative_error(optax.tree.get(after.opt_state, "trace"), plain_gradient(name)[0]) < 1e-5


@pytest.mark.parametrize(("rank", "split"), [(0, 1), (2, 2)])
@pytest.mark.slow
def test_a_sharded_update_is_the_plain_one_and_a_device_holds_under_a_third(rank, split):
    arch = dataclasses.replace(ARCH, lora_rank=rank, tied_embeddings=not rank)
    devices, rows, optimizer = tuple(jax.devices()), make_rows(), adamw(1e-2, 0.1, 0.01, b1=0.0)
    trained, frozen = split_weights(random_variables(arch))
    moments = jax.device_get(optimizer.transformation().init(trained))
    whole = TrainState(trained, by_layer(frozen), moments)
    state = place(whole, devices, shard=True)
    held = [x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state)]
    assert sum(held) == bytes_per_device(state) < bytes_per_device(whole) / 3

    tokens, targets = jax.tree.map(
        lambda x: x.reshape(16 // split, -1), (rows.tokens, rows.targets)
    )
    rows, learner = (
        Rows(rows.prefix, tokens, targets, np.ones(len(tokens), bool), split),
        HostLearner(Transformer(arch, SMALL_TILES), devices, 96),
    )
    assert len(set(learner.batch(rows, 1.0).packed.count)) > 1
    after, metrics = learner.update(state, rows, OBJECTIVES["grpo"][0], optimizer, TEMPERATURE)
    after, (grads, loss) = jax.tree.map(np.asarray, on_host(after)), plain_gradient("grpo", arch)
    norm, loss = float(optax.tree.norm(grads)), float(loss)
    assert (metrics["grad_norm"], metrics["loss"]) == pytest.approx((norm, loss), rel=1e-5)
    clipped = optax.tree.scale(0.01 / norm, grads)
    assert relative_error(optax.tree.get(after.opt_state, "mu"), clipped) < 1e-5
    changes = optimizer.transformation().update(clipped, whole.opt_state, trained)[0]
    assert relative_error(optax.tree.sub(after.trained, trained), changes) < 1e-3


def test_bfloat16_gives_nearly_the_plain_gradient_and_small_steps_move_the_weights():
    model = Transformer(ARCH, ComputeConfig("bfloat16"))
    variables, optimizer = random_variables(ARCH), adamw(1e-6, max_grad_norm=1e9, b1=0.0)
    state = TrainState(variables, {}, jax.device_get(optimizer.transformation().init(variables)))
    learner = HostLearner(model, tuple(jax.devices()[:1]), 160)
    after, _ = learner.update(state, make_rows(), Likelihood(), optimizer, TEMPERATURE)
    error = relative_error(optax.tree.get(after.opt_state, "mu"), plain_gradient("sft")[0])
    assert 1e-4 < error < 0.03
    moved = jax.tree.map(lambda new, old: np.mean(new != old), after.trained, variables)
    assert min(jax.tree.leaves(moved)) > 0.9


def test_shard_map_gives_the_plain_gradient():
    devices = jax.devices()[:2]
    batch = HostLearner(MODEL, tuple(devices), 96).batch(make_rows(), TEMPERATURE)
    state = TrainState(random_variables(ARCH), {}, None)

    def run(state, batch):
        return gradient(MODEL, state, jax.tree.map(lambda x: x[0], batch), OBJECTIVES["grpo"][0])[0]

    specs = {"in_specs": (PartitionSpec(), PartitionSpec(AXIS)), "out_specs": PartitionSpec()}
    grads = jax.jit(jax.shard_map(run, mesh=Mesh(devices, AXIS), **specs))(state, batch)
    assert relative_error(grads, plain_gradient("grpo")[0]) < 1e-5


@pytest.mark.parametrize("name", OBJECTIVES)
def test_the_order_of_rows_and_whatever_pads_them_change_nothing(name):
    rows = make_rows()
    past_the_end = np.flip(np.flip(rows.targets.mask, 1).cumsum(1), 1) == 0
    junk = {
        key: np.where(rows.targets.mask, getattr(rows.targets, key), 1e4)
        for key in ("old_logp", "ref_logp", "advantages")
    }
    rows = rows._replace(
        tokens=np.where(past_the_end, 49, rows.tokens), targets=rows.targets._replace(**junk)
    )
    order = np.random.default_rng(0).permutation(np.arange(16).reshape(8, 2)).ravel()
    grads, _, _ = packed_gradient(rows.take(order), name)
    assert relative_error(grads, plain_gradient(name)[0]) < 1e-5


@pytest.mark.parametrize("name", OBJECTIVES)
def test_an_all_masked_batch_gives_a_zero_gradient(name):
    rows = make_rows()
    rows.targets.turn[:] = -1
    grads, loss, _ = packed_gradient(rows, name)
    assert loss == 0
    assert optax.tree.norm(grads) == 0


class TestOptimizerStep:
    learner = HostLearner(MODEL, tuple(jax.devices()[:1]), 96)
    objective = OBJECTIVES["grpo"][0]

    def step(self, rows, optimizer, objective=objective):
        variables = random_variables(ARCH)
        before = jax.device_get(
            TrainState(variables, {}, optimizer.transformation().init(variables))
        )
        after, metrics = self.learner.update(before, rows, objective, optimizer, TEMPERATURE)
        return before, jax.device_get(after), metrics

    def test_is_clipped_adamw(self):
        before, after, metrics = self.step(make_rows(), adamw(1e-2, 0.1, max_grad_norm=0.01))
        grads = plain_gradient("grpo")[0]
        plain = optax.chain(
            optax.clip_by_global_norm(0.01), optax.adamw(1e-2, b2=0.99, weight_decay=0.1)
        )
        changes, _ = plain.update(grads, plain.init(before.trained), before.trained)
        assert relative_error(optax.tree.sub(after.trained, before.trained), changes) < 1e-3
        np.testing.assert_allclose(metrics["grad_norm"], optax.tree.norm(grads), rtol=1e-5)

    def test_a_non_finite_gradient_changes_nothing_and_is_reported(self):
        rows = make_rows()
        rows.targets.advantages[5, 7] = np.inf
        before, after, metrics = self.step(rows, adamw(1e-2))
        assert metrics["skipped"] == 1
        chex.assert_trees_all_equal(after.trained, before.trained)
        chex.assert_trees_all_equal(lasting_state(after.opt_state), lasting_state(before.opt_state))

    def test_leaving_out_rows_without_advantage_is_exact(self):
        rows, objective = make_rows(), self.objective.replace(kl_coef=0.0)
        rows.targets.advantages[4:12] = 0
        _, whole, _ = self.step(rows, adamw(1e-2), objective)
        rows = rows._replace(needs_grad=rows.targets.advantages.any(1))
        _, part, _ = self.step(rows, adamw(1e-2), objective)
        moments = (optax.tree.get(state.opt_state, "mu") for state in (part, whole))
        assert relative_error(*moments) < 1e-5

    def test_measures_the_ratio_the_clip_and_the_kl(self):
        rows = make_rows()
        t, logp = rows.targets, np.asarray(plain_scores(ARCH, 5)[0])
        ratio, d = np.exp(logp - t.old_logp)[t.mask], (logp - t.ref_logp)[t.mask]
        clipped = np.where(t.advantages[t.mask] > 0, ratio > 1.2, ratio < 0.8)
        _, _, metrics = self.step(rows, adamw(1e-2))
        expected = [clipped.mean(), ratio.min(), ratio.max(), (np.exp(-d) + d - 1).mean()]
        actual = [metrics[name] for name in ("clip_frac", "ratio_min", "ratio_max", "kl")]
        np.testing.assert_allclose(actual, expected, rtol=1e-4)
