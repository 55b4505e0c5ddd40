import dataclasses
import itertools

import jax
import numpy as np
import pytest
from scipy import stats

from support.models import llama, plain_logits, random_variables
from turnax.algos.policy.attention import LayerType
from turnax.algos.policy.compute import ComputeConfig
from turnax.algos.policy.generation import PassShape
from turnax.algos.policy.transformer import Transformer
from turnax.experiments.core.placement import place
from turnax.experiments.inference import pass_shapes
from turnax.experiments.inference.engine import Engine, GenerationRequest
from turnax.experiments.inference.row_manager import RowManager
from turnax.experiments.models.weights import by_layer

ARCH = llama(3, 16, 24, 2, 4, 2, 4, layer_types=(LayerType(), LayerType(window=6)))
PREFIX, PROMPT = np.array([1, 2], np.int32), [0, 1, 1, 2, 0, 0, 2, 1, 0, 2]
PLAIN, DRAFTED = PassShape(16, 1), PassShape(16, 4)


def engine_with(shapes, rows=32, arch=ARCH, devices=1, shard=False, **how):
    devices = tuple(jax.devices()[:devices])
    engine = Engine(Transformer(arch, ComputeConfig(**how)), PREFIX, rows, 64, devices)
    engine.runner.shapes.decoding = shapes
    engine.open(place(random_variables(arch), devices, shard))
    return engine


def turns(engine, noise, temperatures=(1.0,), stop_ids=(), max_passes=99):
    engine.cache.clear(range(len(noise)))
    requests = [
        GenerationRequest(noise.shape[1], t) for _, t in zip(noise, itertools.cycle(temperatures))
    ]
    for row, request in enumerate(requests):
        engine.add(row, request, PROMPT, noise[row])
    while engine.running:
        engine.step(stop_ids, 0, max_passes)
    return requests


@pytest.mark.parametrize(
    ("stop_ids", "max_passes", "devices", "shard"),
    [((), 99, 1, False), ((2,), 2, 1, False), ((2,), 99, 2, True)],
)
def test_drafts_change_no_token_and_no_log_prob(stop_ids, max_passes, devices, shard):
    plain, drafted = engine_with([PLAIN]), engine_with([PassShape(5, 4)], 32, ARCH, devices, shard)
    for noise in np.random.default_rng(0).random((3, 32, 54)):  # to the cache's last position
        settings = noise, (0.0, 0.5, 2.0), stop_ids, max_passes
        for a, b in zip(turns(plain, *settings), turns(drafted, *settings), strict=True):
            assert a.tokens == b.tokens
            np.testing.assert_allclose(a.logp, b.logp, atol=1e-4)
    assert drafted.passes < plain.passes == plain.sampled_tokens == drafted.sampled_tokens


def conversations(engine):
    """Two groups of four play three turns, and then each row goes on from part of another's."""
    rng, played = np.random.default_rng(0), []

    def turn(contexts):
        requests = [GenerationRequest(int(rng.integers(2, 9)), 1.0) for _ in contexts]
        for row, (request, context) in enumerate(zip(requests, contexts, strict=True)):
            engine.add(row, request, context, rng.random(8))
        while engine.running:
            engine.step((), stragglers=len(engine.running) // 2)
        played.extend(requests)
        return [context + x.tokens for context, x in zip(contexts, requests, strict=True)]

    contexts = [PROMPT] * 4 + [PROMPT[:1]] * 4
    for _ in range(3):
        contexts = [x + rng.integers(3, size=rng.integers(1, 9)).tolist() for x in turn(contexts)]
    sources = [1, 0, 0, 3, 7, 7, 6, 6]
    engine.cache.branch(range(8), sources, [6] * 8)
    turn([[*contexts[source][:6], 1, 2] for source in sources])
    return played


@pytest.mark.parametrize(
    ("width", "devices", "shard", "gathers"),
    [(1, 1, False, False), (4, 2, True, False), (1, 2, True, True)],
)
def test_a_cache_of_rows_samples_what_a_pool_does(monkeypatch, width, devices, shard, gathers):
    monkeypatch.setattr(pass_shapes, "_FEWEST_KEYS", 24)
    monkeypatch.setattr(pass_shapes, "_ROWS_PASS", 8)
    monkeypatch.setattr(pass_shapes, "_NARROWEST_BLOCK", 8 if shard else 4)
    shapes = [PassShape(8 // devices, width)]
    rows = engine_with(shapes, 8, ARCH, devices, shard, caches_rows=True, gathers_once=gathers)
    for a, b in zip(conversations(engine_with([PLAIN], 8)), conversations(rows), strict=True):
        assert a.tokens == b.tokens
        np.testing.assert_allclose(a.logp, b.logp, atol=1e-4)


def test_in_a_cache_of_rows_a_groups_prompt_is_computed_once_on_each_device():
    cache = RowManager(6, 16, devices=2)
    blocks = cache.allocate(dict.fromkeys(range(5), PROMPT), 64)
    assert [[(x.row, len(x.tokens)) for x in own] for own in blocks] == [[(0, 10)], [(3, 10)]]
    assert cache.take_copies() == [(0, 1), (0, 2), (3, 4)]


def test_in_a_cache_of_rows_an_observation_is_one_block_and_a_pass_reads_little_padding():
    shapes = pass_shapes.PassShapes(Transformer(ARCH, ComputeConfig(caches_rows=True)), 8, 5000)
    assert all(tokens <= shapes.block_width(tokens) for tokens in range(1, 1025))
    keys = np.array([shapes.reaching(PLAIN, longest).keys for longest in range(5000)])
    assert np.unique(keys).tolist() == [512, 1024, 1536, 2048, 3072, 4096, 5000]
    assert (keys > np.arange(5000)).all()


def test_with_drafts_whole_turns_follow_the_models_distribution():
    engine, length, rng = engine_with([DRAFTED]), 4, np.random.default_rng(0)
    drawn = [x.tokens for _ in range(250) for x in turns(engine, rng.random((32, length)), [2.0])]
    assert 0.3 < engine.passes / engine.sampled_tokens < 0.8  # drafts are both kept and rejected
    counts = np.bincount(np.array(drawn) @ 3 ** np.arange(length)[::-1], minlength=3**length)

    def fit(temperature):
        def probability(turn):
            tokens = jax.numpy.append(np.array([*PREFIX, *PROMPT]), turn)
            logits = plain_logits(ARCH, random_variables(ARCH), tokens)[-length - 1 : -1]
            return jax.nn.softmax(logits / temperature)[np.arange(length), turn].prod()

        every_turn = np.array(list(itertools.product(range(3), repeat=length)))
        expected = np.array(jax.jit(jax.vmap(probability))(every_turn), float)
        assert expected.min() * len(drawn) > 5
        return stats.chisquare(counts, expected / expected.sum() * len(drawn)).pvalue

    assert fit(2.0) > 0.01
    assert fit(1.7) < 1e-4  # so the test would notice a slight lean towards likely tokens


@pytest.mark.parametrize(("temperature", "pays"), [(0.05, True), (100.0, False)])
def test_drafts_are_used_only_while_they_are_right(temperature, pays):
    engine = engine_with([PLAIN, DRAFTED], 16, dataclasses.replace(ARCH, vocab_size=64))
    for noise in np.random.default_rng(0).random((8, 16, 24)):
        turns(engine, noise, [temperature])
    assert (engine.passes < engine.sampled_tokens) == pays


def test_a_turn_takes_at_most_three_transfers_though_its_group_parts(monkeypatch):
    shapes, arch = [PassShape(2, 1), PLAIN], dataclasses.replace(ARCH, vocab_size=64)
    engine, transfers = engine_with(shapes, 16, arch), []
    get = jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda x: (transfers.append(1), get(x))[1])
    requests = turns(engine, np.random.default_rng(0).random((16, 24)))
    assert {len(x.tokens) for x in requests} == {24}
    assert 1 < len(transfers) <= 3


def test_decoding_converts_frozen_weights_a_few_at_a_time():
    arch = llama(64, 256, 1024, 12, 4, 4, 64)
    frozen = jax.tree.map(lambda x: x.astype("bfloat16"), by_layer(random_variables(arch)))
    engine = Engine(Transformer(arch), PREFIX[:0], 4, 16, tuple(jax.devices()[:1]))
    assert engine.memory(frozen)["decoding"] < sum(x.nbytes for x in jax.tree.leaves(frozen))
