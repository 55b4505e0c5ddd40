"""PPO's critic, distillation, importance sampling and the library's calls, in whole runs."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from support.runs import QUICK, quick_config, reproducible, toy_config, trainer_and_state
from turnax.experiments import UserError, evaluate, export, train
from turnax.scripts.examples import own_loop


@pytest.mark.parametrize("overrides", [["algo=ppo", "policy.lora_rank=2"], ["algo=gigpo"]], ids=str)
@pytest.mark.slow
def test_a_run_resumes_bit_for_bit_and_exports_only_its_policy(quick_run, tmp_path, overrides):
    def run(name, steps):
        start = f"policy={quick_run}", "sft.steps=0", "eval.pass_k=0", "eval.every=2"
        return train(
            quick_config(*start, *overrides, f"steps={steps}"), tmp_path / name, progress=False
        )

    rows, _, _ = run("whole", 4), run("cut", 2), run("cut", 4)
    assert reproducible(tmp_path / "cut") == reproducible(tmp_path / "whole")
    export(tmp_path / "whole", tmp_path / "model")
    assert not [name for name in load_file(tmp_path / "model/model.safetensors") if "value" in name]
    if "algo=ppo" in overrides:
        assert rows[1]["train/explained_variance"] == 0 != rows[4]["train/explained_variance"]


def test_the_critic_learns_the_returns_and_each_reward_is_paid_at_its_turns_last_token():
    trainer, state = trainer_and_state(
        toy_config(
            "Ascii",
            "algo=ppo",
            "algo.lam=1",
            "rl.value_coef=10",
            "rl.value_learning_rate=0.01",
            "algo.whitening=false",
        )
    )
    state, episodes = trainer.roll_out(state, np.arange(4), 1)
    batch, _ = trainer.advantages(state, episodes)
    to_go = np.take_along_axis(
        episodes.rewards[:, ::-1].cumsum(-1)[:, ::-1], episodes.turn.clip(0), 1
    )
    np.testing.assert_allclose(batch.returns, to_go * (episodes.turn >= 0), atol=1e-6)
    np.testing.assert_array_equal(batch.advantages, batch.returns)
    for step in range(1, 16):
        state, _ = trainer.update(state, batch, step)
        batch, metrics = trainer.advantages(state, episodes)
    assert metrics["train/explained_variance"] > 0.3


def test_distillation_pays_the_teachers_log_prob_less_the_students(quick_run, llama_folder):
    def distil(teacher, *overrides):
        config = quick_config(
            "algo=distill", f"policy={quick_run}", f"rl.teacher={teacher}", *overrides
        )
        trainer, state = trainer_and_state(config)
        return trainer.advantages(*trainer.roll_out(state, np.arange(4), 1))

    assert np.abs(distil(quick_run, "rl.temperature=0.7")[0].advantages).max() < 1e-4
    batch, metrics = distil(quick_run, "rl.teacher_revision=sft-0")
    mean = batch.advantages[batch.episodes.turn >= 0].mean()
    assert metrics["advantage/teacher_kl"] == pytest.approx(-mean, rel=1e-4)
    assert mean < -3  # an untrained teacher finds each token as unlikely as any other
    with pytest.raises(UserError, match="another tokenizer"):
        distil(llama_folder)


def test_importance_sampling_weighs_each_token_up_to_the_cap():
    trainer, state = trainer_and_state(toy_config("Ascii", "rl.importance_sampling=true"))
    state, episodes = trainer.roll_out(state, np.arange(4), 1)
    weights, norms = jax.device_get(state.train.variables), []
    for shift in (0, np.log(1.5), np.log(5)):
        shifted = episodes._replace(logp=episodes.logp - np.float32(shift))
        _, metrics = trainer.update(trainer.init(weights), trainer.advantages(state, shifted)[0], 1)
        norms.append(metrics["train/grad_norm"])
    np.testing.assert_allclose(np.divide(norms, norms[0]), [1, 1.5, 2], rtol=1e-4)
    assert metrics["train/importance_capped_frac"] == 1


def test_a_users_own_advantages_and_tasks_are_checked():
    trainer, state = trainer_and_state(toy_config("Ascii"))
    state, episodes = trainer.roll_out(state, [3, 3], 1)
    batch = trainer.batch(episodes, np.arange(16).reshape(2, 8))
    assert batch.advantages.max(-1).tolist() == list(range(16))
    with pytest.raises(UserError, match="one of the shapes"):
        trainer.batch(episodes, np.zeros(5))
    with pytest.raises(UserError, match="from 0 to 15"):
        trainer.roll_out(state, [16], 1)


@pytest.mark.slow
def test_the_example_loop_trains_and_saves_what_it_evaluated(tmp_path, capsys):
    own_loop.main(tmp_path, *QUICK, "steps=2", "eval.pass_k=0")
    saved = evaluate(
        tmp_path / "warm-start", ["checklist.areas=[]"], policy=str(tmp_path / "model")
    )
    assert f"step 2: held-out success {saved['success']:.1%}" in capsys.readouterr().out
