"""Every key of a config. `scripts/write_docs.py` makes docs/reference/config.md of this file."""

import dataclasses
import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import ConfigDict, Field, JsonValue, StrictBool, model_validator
from pydantic.dataclasses import dataclass

from turnax.algos.losses import KLEstimator
from turnax.experiments.core.redaction import masked

Count = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
Size = Annotated[int, Field(strict=True, ge=1, lt=2**31)]
Number = Annotated[float, Field(strict=True)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Momentum = Annotated[Number, Field(ge=0, lt=1)]
Name = Annotated[str, Field(min_length=1)]
Label = Annotated[str, Field(pattern=r"^[\w-]+$")]  # which becomes part of keys and of file names

StageName = Literal["sft", "preference", "rl", "judge"]
STAGE_NAMES: tuple[StageName, ...] = get_args(StageName)
Area = Literal[
    "success",
    "tool_use",
    "recovery",
    "efficiency",
    "safety",
    "robustness",
    "hacking_resistance",
    "regression",
]

TINY = "tiny"
MUTATE = "mutate"
ADAMW = "adamw"
MASTERY = "mastery"
ADAMW_DEFAULTS = {"weight_decay": 0.0, "b1": 0.9, "b2": 0.99}
KEY_VARIABLE = "TURNAX_KEY"
_RULES = ConfigDict(extra="forbid", allow_inf_nan=False)


@dataclass(frozen=True, kw_only=True, config=_RULES)
class EnvConfig:
    """The environment.

    `env=NAME` is short for `env.name=NAME`, and the section's other keys are passed to it. A list
    of such sections trains on a mixture.
    """

    name: Name
    """A built-in name, a benchmark, a gymnasium id, `textarena/ID`, `FILE.py:FACTORY`, a dataset's
    file or an SOP-Bench folder.
    """
    options: dict[str, Any] = Field(default_factory=dict)  # the section's other keys


@dataclass(frozen=True, kw_only=True, config=_RULES)
class HarnessConfig:
    """Your own agent program, in place of `env`. Set one of `function`, `command` and `url`."""

    function: Name | None = None
    """`FILE.py:NAME`, which is called with a `Rollout` for each episode."""
    command: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """A program that is started for each episode, without a shell."""
    url: Name | None = None
    """A service that gets `POST /rollout` for each episode."""
    tasks: Name
    """A file of JSON Lines or a JSON array. A task is any JSON value."""
    eval_tasks: Name | None = None
    """A file of held-out tasks, of which any that is also a training task is dropped. Without it, a
    fifth of `tasks` are held out.
    """
    task_key: tuple[Name, ...] = ()
    """The fields that say what a task is, as in `[question]`. By default they are all but `id`,
    `task_id`, `instance_id` and `uuid`, so name such a field if it tells your tasks apart.
    """
    timeout: Positive = 600.0
    """The seconds allowed for an episode. In the first batch, that includes compiling the model."""
    parallel: Size | None = None
    """The number of concurrent episodes. The default is `rollout.parallel`, and at most 32
    commands. Raise it for slow tools. Contexts that do not fit in the KV cache are prefilled again.
    """
    limit_reward: Annotated[Number, Field(gt=-1e18, lt=1e18)] | None = None
    """The reward of an episode that hit a limit and did not report. By default it is 0 or its
    group's worst reward, whichever is lower.
    """
    record: StrictBool = True
    """Whether to save each episode in the run's `recordings/`."""
    host: Name = "127.0.0.1"
    """Where the server listens. Any address but loopback requires a key."""
    port: Annotated[Count, Field(lt=2**16)] = 0
    """The server's port. With 0, it takes a free one."""
    public_url: Name | None = None
    """The server's address as a harness in a container or on another machine sees it."""
    key_variable: Name = KEY_VARIABLE
    """The environment variable that holds the server's key. A function or a command does not
    inherit it.
    """

    @property
    def name(self) -> str:
        return self.function or self.url or " ".join(masked(self.command or ()))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(way is not None for way in (self.function, self.command, self.url)) != 1:
            raise ValueError("set one of function, command and url")
        return self


@dataclass(frozen=True, kw_only=True, config=_RULES)
class PolicyConfig:
    """The model. `policy=NAME` is short for `policy.name=NAME`."""

    name: Name
    """`tiny`, a Hub id, a model's folder, a PEFT adapter or a run's folder."""
    revision: Name | None = None
    """A Hub revision, or a run's checkpoint such as `rl-0` or `best`. The default is the latest."""
    lora_rank: Count = 0
    """A rank above 0 trains LoRA adapters in place of all the weights."""
    lora_alpha: Positive | None = None
    """The adapters are scaled by this value divided by the rank. The default is the rank."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Switches of the chat template, as in `{enable_thinking: false}`. They become the template's
    defaults in the run and in its export.
    """
    layers: Size | None = None
    """The tiny policy's layers, by default 2."""
    width: Size | None = None
    """The tiny policy's width, by default 64."""
    heads: Size | None = None
    """The tiny policy's attention heads, by default 4."""
    merges: Annotated[Count, Field(le=65_536)] | None = None
    """The most tokens that the tiny policy learns from an environment's text, by default 512. With
    0 it reads bytes.
    """

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name != TINY and (self.layers or self.width or self.heads or self.merges):
            raise ValueError("layers, width, heads and merges shape the tiny policy only")
        if self.lora_alpha and not self.lora_rank:
            raise ValueError("lora_alpha needs lora_rank")
        if self.revision and self.name == TINY:
            raise ValueError("the tiny policy has no revisions")
        if self.chat_template_kwargs and self.name == TINY:
            raise ValueError("the tiny policy's chat template has no switches")
        return self


@dataclass(frozen=True, kw_only=True, config=_RULES)
class AlgoConfig:
    """The algorithm.

    `algo=NAME` is short for `algo.name=NAME`, and the section's other keys are the options of its
    parts.
    """

    name: Name
    """A built-in algorithm, `sft`, `judge`, or `FILE.py:NAME`."""
    advantage: Name | None = None
    """Replaces the algorithm's advantage with a built-in one or with `FILE.py:NAME`."""
    loss: Name | None = None
    """Replaces its loss in the same way."""
    reduction: Name | None = None
    """Replaces its reduction in the same way."""
    selector: Name | None = None
    """`FILE.py:NAME` for a function that chooses each step's tasks."""
    signal: Literal["reward", "success"] = "reward"
    """What RL trains on, where `success` is the verifier's verdict."""
    resample: Count = 0
    """Samples up to this many extra batches to replace groups whose advantages are all 0, and masks
    any such groups that remain. The `rollout/` metrics describe the first batch.
    """
    options: dict[str, Any] = Field(default_factory=dict)  # the keywords of its parts

    @property
    def stage(self) -> StageName:
        if self.advantage or self.loss:
            return "rl" if self.advantage else "preference"
        return "judge" if self.name == "judge" else "sft"


@dataclass(frozen=True, kw_only=True, config=_RULES)
class OptimizerConfig:
    """A stage's optimiser.

    `optimizer=NAME` is short for `optimizer.name=NAME`, and the section's other keys are passed to
    it.
    """

    name: Name = ADAMW
    """An optimiser of `optax` or `optax.contrib`, or `FILE.py:NAME`."""
    options: dict[str, Any] = Field(default_factory=dict)  # the section's other keys


@dataclass(frozen=True, kw_only=True, config=_RULES)
class StageConfig:
    """The keys that `sft`, `preference`, `rl` and `judge` all have."""

    optimizer: OptimizerConfig = Field(default_factory=OptimizerConfig)
    """A name, `FILE.py:NAME`, or a section such as `{name: sgd, momentum: 0.9}`."""
    learning_rate: Positive | None = None
    """The peak rate. The default depends on the stage and on what is trained."""
    schedule: Name = "constant"
    """`constant`, `linear`, `cosine`, `FILE.py:NAME` or, for RL, `mastery`. `linear` and `cosine`
    decay the rate towards 0 over the stage.
    """
    warmup_steps: Count = 0
    """Steps of linear warm-up, which multiplies any schedule."""
    max_grad_norm: Positive = 1.0
    """The gradient is clipped to this norm before the optimiser sees it."""
    weight_decay: NonNegative | None = None
    """The weight decay, which is 0 for AdamW. This key, `b1` and `b2` go to an optimiser that takes
    them, and any but AdamW keeps its own defaults. The same key under `optimizer` wins, and a run
    warns of one that has no effect.
    """
    b1: Momentum | None = None
    """The decay of the first moment, which is 0.9 for AdamW."""
    b2: Momentum | None = None
    """The decay of the second moment, which is 0.99 for AdamW."""

    def __post_init__(self) -> None:
        if self.optimizer.name == ADAMW:
            for key, default in ADAMW_DEFAULTS.items():
                if getattr(self, key) is None:
                    object.__setattr__(self, key, default)


@dataclass(frozen=True, kw_only=True, config=_RULES)
class OfflineConfig(StageConfig):
    """The keys of `sft` and `preference`, which train on a fixed set of examples.

    To add such a stage to a run, give it `steps` and a source of examples.
    """

    steps: Count = 0
    """The steps of this stage, when it is not the main one."""
    batch_size: Size = 16
    """The conversations or pairs in a step."""
    data: Name | None = None
    """A file of trajectories, or of preference pairs."""
    demonstrator: Name | None = None
    """One of the environment's scripted policies, which then plays the episodes."""
    temperature: NonNegative = 1.0
    """The sampling temperature when a model plays the episodes."""
    max_tokens: Size | None = None
    """The length limit for a row of `data`. The default is the model's context."""
    overlong: Literal["error", "skip"] = "error"
    """What to do with a longer row, which is never truncated. `skip` reports how many it skips."""


@dataclass(frozen=True, kw_only=True, config=_RULES)
class SFTConfig(OfflineConfig):
    """Supervised fine-tuning."""

    schedule: Name = "linear"
    """The schedule of the learning rate, which differs from other stages' only in its default."""
    teacher: Name | None = None
    """A run's folder or a model, which then plays the episodes."""
    teacher_revision: Name | None = None
    """The teacher's checkpoint or revision."""
    episodes: Size = 512
    """How many episodes the demonstrator or the teacher plays."""
    min_reward: Number | None = None
    """Keeps only the episodes and the rows of `data` with at least this reward."""
    general_data: Name | None = None
    """A file of general conversations to mix in."""
    general_share: Annotated[Number, Field(ge=0, lt=1)] = 0.5
    """Their share of the examples."""


@dataclass(frozen=True, kw_only=True, config=_RULES)
class PreferenceConfig(OfflineConfig):
    """Training on pairs of a chosen and a rejected episode."""

    algo: AlgoConfig | None = None
    """`dpo` or `dmpo`, with its options, when this is not the main stage."""
    pairs: Literal["episodes", "forks"] = "episodes"
    """What is paired, where `forks` are continuations from the same turn."""
    tasks: Size = 64
    """The tasks to roll out. Each gives at most one pair."""
    group_size: Annotated[Size, Field(ge=2)] = 8
    """The episodes for each task."""
    min_gap: NonNegative = 0.0
    """The chosen side's reward must exceed the rejected side's by more than this."""
    fork_turns: Size = 1
    """How many turns of each continuation are trained."""


@dataclass(frozen=True, kw_only=True, config=_RULES)
class JudgeConfig(StageConfig):
    """Training a judge, with `algo=judge`."""

    schedule: Name = "linear"
    """The schedule of the learning rate, which differs from other stages' only in its default."""
    batch_size: Size = 32
    """The episodes in a step."""
    data: Name | None = None
    """A file of conversations with a `success` field, as `turnax eval --record` and `convert-data`
    write. A fifth of its prompts are held out, and so is every row from a held-out task, so record
    with `eval.split=train`.
    """
    episodes: Count = 2048
    """The episodes that the policy plays on training tasks. A resumed run plays them again."""
    eval_episodes: Size = 512
    """The episodes that it plays on the tasks of `eval.split`."""
    temperature: NonNegative = 1.0
    """The sampling temperature for those episodes."""
    demonstrator: Name | None = None
    """A scripted policy that plays some of the training episodes. Use one if the policy seldom
    succeeds.
    """
    demonstrator_share: Annotated[Number, Field(ge=0, lt=1)] = 0.25
    """The share that it plays."""


@dataclass(frozen=True, kw_only=True, config=_RULES)
class JudgedConfig:
    """Using a trained judge in RL. `rl.judge=DIR` is short for `rl.judge.name=DIR`."""

    name: Name
    """The judge's run folder."""
    use: Literal["reward", "gate"] = "reward"
    """With `reward`, an episode earns 1 if the judge passes it and 0 otherwise. The curriculum,
    evolution and replay then follow the judge too, so training tasks need no verifier and may
    report `success=False`. With `gate`, an episode keeps the environment's reward and verdict only
    if the judge passes it.
    """
    threshold: Share = 0.5
    """The probability of yes that an episode needs to pass."""
    floor: Number = 0.0
    """With `gate`, the highest reward for an episode that the judge fails."""


@dataclass(frozen=True, kw_only=True, config=_RULES)
class RLConfig(StageConfig):
    """Reinforcement learning. Each step samples one batch and trains on it."""

    tasks: Size = 4
    """The tasks in a batch."""
    group_size: Size = 8
    """The episodes for each task. It may be 1 if the advantage needs no group."""
    temperature: Positive = 1.0
    """Used both for sampling and for the trainer's log-probs. There is no top-p or top-k."""
    minibatches: Size = 1
    """The updates in one pass over a batch. A group is never split across them."""
    epochs: Size = 1
    """The passes over each batch, which therefore gives `minibatches` × `epochs` updates."""
    lag: Annotated[Count, Field(le=64)] = 0
    """How many steps ahead a batch is sampled, during an update. With 0 it is not."""
    kl_coef: NonNegative = 0.0
    """The weight of a KL penalty to the reference policy, which `kl_anchor` chooses."""
    kl_estimator: KLEstimator = "k2"
    """With d the log-prob minus the reference's, `k1` is d, `k2` is d²/2, and `k3` is exp(−d) + d −
    1. The expected gradient of k2 is the gradient of the KL.
    """
    kl_anchor: Literal["stage", "phase"] = "stage"
    """Whether the reference is the policy at the start of the stage, or of each phase."""
    phase_steps: Size = 10
    """The steps in a phase. Between phases, tasks evolve and a `phase` anchor moves."""
    entropy_coef: NonNegative = 0.0
    """The weight of an entropy bonus."""
    importance_sampling: Literal["auto"] | StrictBool = "auto"
    """Whether to weight each token for the gap between the sampler and the trainer. `auto` is true
    in bfloat16 or with a lag, unless the loss reads the sampler's likeliest tokens.
    """
    importance_cap: Annotated[Number, Field(ge=1)] = 2.0
    """The largest such weight."""
    top_tokens: Annotated[Size, Field(le=128)] = 8
    """How many of its likeliest tokens the sampler reports, if the loss reads them."""
    value_coef: NonNegative = 0.5
    """The weight of the critic's loss, if the advantage takes `values`."""
    value_clip: Positive | None = 0.2
    """How far a value may move within one batch. `null` sets no limit."""
    value_learning_rate: Positive | None = None
    """The value head's rate, which follows the policy's schedule. The default is 0.1 divided by the
    model's width.
    """
    teacher: Name | None = None
    """The model or run to distil from, if the advantage takes `teacher_logp`."""
    teacher_revision: Name | None = None
    """The teacher's revision or checkpoint."""
    judge: JudgedConfig | None = None
    """A trained judge, which then scores the episodes."""
    shuffle_rewards: StrictBool = False
    """Shuffles the rewards among a batch's episodes, as a control experiment."""

    def starts_phase(self, step: int) -> bool:
        return step > 1 and (step - 1) % self.phase_steps == 0


@dataclass(frozen=True, kw_only=True, config=_RULES)
class EvolutionConfig:
    """New training tasks, evolved from those that the policy fails."""

    proposals: Count = 0
    """How many tasks to propose between two phases. With 0, none evolve."""
    proposer: Name = MUTATE
    """`mutate` uses the environment's own mutation. The kit and harnesses have none, so give
    `FILE.py:FUNCTION`, or an endpoint as `MODEL@URL`, which needs the `openai` extra.
    """
    instructions: Name | None = None
    """The system prompt for an endpoint, which also gets the tools and the failed task with its
    labels. By default it asks for an easier task.
    """
    demonstrator: Name | None = "expert"
    """The scripted policy that screens new tasks, if the environment has one of that name. `null`
    turns screening off.
    """
    identity: tuple[Name, ...] = ()
    """The fields that decide whether two tasks are the same, such as `[question]`. By default,
    tasks are compared as they are for holding out.
    """
    max_share: Share = 0.5
    """Original hard tasks are replaced only until evolved tasks reach this share of the pool."""


@dataclass(frozen=True, kw_only=True, config=_RULES)
class ReplayConfig:
    """Training again on earlier successes."""

    episodes: Count = 0
    """The episodes to replay in each step. It must be a multiple of `rl.group_size` ×
    `rl.minibatches`.
    """
    capacity: Size = 512
    """How many of the latest rows the buffer keeps."""
    min_perplexity: Positive = 1 / 0.95
    """A turn is trained only if its perplexity under the current policy is at least this."""
    max_perplexity: Positive = 1 / 0.5
    """A turn is trained only if that perplexity is also at most this."""
    advantage: Positive = 1.0
    """The advantage of a replayed token."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_perplexity >= self.max_perplexity:
            raise ValueError("min_perplexity must be below max_perplexity")
        return self


@dataclass(frozen=True, kw_only=True, config=_RULES)
class CurriculumConfig:
    """Drawing tasks by their pass rates. `curriculum=MODE` is short for `curriculum.mode=MODE`."""

    mode: Literal["estimate", "probe", "off"] = "estimate"
    """`estimate` takes pass rates from the training rollouts, at no extra cost. `probe` rolls out
    every training task before each step, as the published method does. `off` samples uniformly.
    """
    low: Share = 0.2
    """A task below this pass rate is hard. The rates from here to `high` are the target band. Tasks
    in the band, and untried ones, are drawn with weight 1.
    """
    high: Share = 0.75
    """A task at this pass rate or more is mastered."""
    hard_weight: Share | None = None
    """The weight of hard tasks. The default is 1, or 0.25 with probes or evolving tasks."""
    mastered_weight: Share | None = None
    """The weight of mastered tasks. The default is 0.1, or 0 with probes. Tasks of weight 0 are
    drawn only when there are too few others to fill a batch.
    """
    decay: Share = 0.98
    """Multiplies each task's counts of passes and trials at every step, which smooths the rates. By
    default, a task that was mastered on 8 rollouts counts as untried again after 103 steps.
    """

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"low ({self.low}) must be below high ({self.high})")
        return self


@dataclass(frozen=True, kw_only=True, config=_RULES)
class RolloutConfig:
    """How long an episode may be, and how many run at once.

    For the tiny policy on a built-in environment or one in JAX, the token limits default to the
    longest possible call and episode.
    """

    max_turns: Size | None = None
    """The turns in an episode. The default is the environment's `max_turns` or gymnasium's
    `max_episode_steps`, or else 16. With a harness it is 64.
    """
    turn_tokens: Size | None = None
    """The tokens sampled in a turn, by default 128. A truncated turn still goes to the environment,
    and a run warns if a quarter of its turns are truncated, naming the limit that cut them.
    """
    max_tokens: Annotated[Size, Field(ge=2)] | None = None
    """The tokens in one context, apart from the system prompt that all tasks share, and at most the
    model's context. The default is 1,024, plus any `turn_tokens` that you set for each turn, plus a
    dataset's longest system message. With a harness it covers the whole context, and the default is
    4,096, plus any `turn_tokens` that you set times any `max_turns` that you set.
    """
    history: Count | None = None
    """Shows the policy only this many of its latest turns. By default it sees all."""
    parallel: Size | None = None
    """The concurrent episodes on each host. The KV cache holds this many times `max_tokens`. For
    Python environments the default fills the spare memory, with at least 4 on a CPU and at most 256
    on a device.
    """
    threads: StrictBool = True
    """Whether each instance of a Python environment runs on a thread of its own."""
    step_timeout: Annotated[Positive, Field(le=1e9)] = 600.0
    """The seconds allowed for a `reset`, a `step`, the constructor or `close`, after which the
    episode is lost. A run warns of a call that has taken 30 seconds.
    """


@dataclass(frozen=True, kw_only=True, config=_RULES)
class LimitsConfig:
    """The keys of `rollout` that one of a run's several environments may set for itself."""

    max_turns: Size | None = None
    """Replaces `rollout.max_turns`."""
    turn_tokens: Size | None = None
    """Replaces `rollout.turn_tokens`."""
    max_tokens: Annotated[Size, Field(ge=2)] | None = None
    """Replaces `rollout.max_tokens`."""


@dataclass(frozen=True, kw_only=True, config=_RULES)
class EvalSetConfig:
    """One more evaluation, on a variant of the run's environment or on another."""

    env: dict[str, Any] = Field(default_factory=dict)
    """Changes to the run's `env`. If it has another `name`, none of the run's options is kept."""
    rollout: LimitsConfig = Field(default_factory=LimitsConfig)
    """The set's own limits, if the run's would not suit it."""
    tasks: Size | None = None
    """The most tasks to evaluate. The default is `eval.tasks`."""


@dataclass(frozen=True, kw_only=True, config=_RULES)
class EvalConfig:
    """Evaluation, both during training and by `turnax eval`."""

    every: Count = 20
    """The steps between evaluations. With 0, only step 0 and the last step are evaluated."""
    tasks: Size = 256
    """The most tasks to evaluate. They are a random sample, and the same in every run."""
    samples: Size = 1
    """The episodes for each task. The policy's draws differ among them and the environment's seed
    does not, so pass@K counts tries with the same luck.
    """
    temperature: NonNegative | None = None
    """The default is `rl.temperature`. 0 is greedy decoding, under which a small policy's score can
    jump when one near tie starts a loop.
    """
    split: Literal["eval", "train"] = "eval"
    """The split to evaluate on. Use `train` while tuning, to keep the held-out tasks unseen."""
    pass_k: Annotated[Count, Field(le=4096)] = 0
    """Extra samples for each task, at temperature 1, in a stage's last evaluation. They give
    `eval/pass@K`. The presets for the built-in environments use 8.
    """
    sets: dict[Label, EvalSetConfig] = Field(default_factory=dict)
    """More evaluations, by name."""
    random: StrictBool = True
    """Whether to measure random play too, where the environment has it."""


@dataclass(frozen=True, kw_only=True, config=_RULES)
class MonitorConfig:
    """What else a run records, for the alarms and the report."""

    tasks: Count = 128
    """The size of a fixed set of training tasks, at most `eval.tasks`, on which each evaluation
    also measures reward and success. 0 turns off the reward-hacking alarm and the best checkpoint.
    """
    groups: Count = 4
    """How many groups of episodes each evaluation saves, for the report and `turnax show`."""
    every: Count = 0
    """Also saves `groups` groups of the training batch once in this many RL steps. 0 saves none."""
    token: Name | None = None
    """The text of one token whose frequency and clipping are logged during RL."""


@dataclass(frozen=True, kw_only=True, config=_RULES)
class ChecklistConfig:
    """The release checklist of `turnax eval`."""

    areas: tuple[Area, ...] = get_args(Area)
    """The areas to measure. `[]` gives success alone, and all of them take 3 to 7 times as many
    episodes.
    """
    tasks: Size = 64
    """How many of the `eval.tasks` are run again for pass@K, each fault and each measure of
    robustness.
    """
    samples: Annotated[Size, Field(le=4096)] = 8
    """The samples for each task, for pass@K."""
    temperature: Positive = 1.0
    """The temperature of those samples."""
    fault_chance: Annotated[Positive, Field(le=1)] = 0.3
    """The probability of an injected fault in each call."""
    max_lost: Share = 0.0
    """The share of lost episodes that the gate allows."""
    general_data: Name | None = None
    """A trajectory file that the run did not train on, for `general_loss`. The default is 24 short
    conversations that a model wrote, which reveal only a large regression.
    """
    input_price: NonNegative = 0.0
    """The price of a million input tokens."""
    output_price: NonNegative = 0.0
    """The price of a million output tokens."""
    call_price: NonNegative = 0.0
    """The price of one tool call."""


@dataclass(frozen=True, kw_only=True, config=_RULES)
class Threshold:
    """The bounds on one measure of the checklist. Write shares as fractions."""

    min: Number | None = None
    """The least value that passes."""
    max: Number | None = None
    """The greatest value that passes."""
    confident: StrictBool = False
    """Whether the measure's whole interval must pass, and not only its estimate."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("a threshold needs min or max")
        return self


@dataclass(frozen=True, kw_only=True, config=_RULES)
class EndpointConfig:
    """An OpenAI-compatible endpoint that is evaluated, or that proposes tasks."""

    key_variable: Name | None = None
    """The environment variable that holds the API key. Without it, `https://api.openai.com` gets
    `OPENAI_API_KEY`, `https://api.anthropic.com` gets `ANTHROPIC_API_KEY`, and any other address
    gets no key.
    """
    parallel: Annotated[Size, Field(le=1024)] = 8
    """The number of concurrent requests."""
    requests_per_minute: Positive | None = None
    """A limit on the rate of requests. By default there is none."""
    retries: Count = 6
    """How often a request is tried again."""
    timeout: Positive = 120.0
    """The seconds allowed for a request."""
    native_tools: StrictBool = True
    """If false, the tools are described in the system prompt."""
    body: dict[str, Any] = Field(default_factory=dict)
    """Extra fields for each request. Null removes a field, as in `{temperature: null}`."""


@dataclass(frozen=True, kw_only=True, config=_RULES)
class MLflowConfig:
    """Logging to MLflow, which needs the `mlflow` extra.

    Its telemetry stays off unless you set `MLFLOW_DISABLE_TELEMETRY` yourself.
    """

    uri: Name | None = None
    """A server, or a store such as `sqlite:///mlflow.db`. Write a password as `${NAME}`."""
    experiment: Name = "turnax"
    """The experiment's name."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if re.search(r"//[^/@:]*:[^$/][^/]*@", self.uri or ""):
            raise ValueError("the run's folder would hold that password: write $VARIABLE for it")
        return self


@dataclass(frozen=True, kw_only=True, config=_RULES)
class WandbConfig:
    """Logging to Weights & Biases. A key that is unset has wandb's own default."""

    project: Name | None = None
    """The project to log to. Without one, nothing is logged."""
    entity: Name | None = None
    """The user or the team."""
    group: Name | None = None
    """The group of runs. In a sweep, the default is the name of its folder."""
    mode: Literal["online", "offline"] | None = None
    """Whether to send the metrics now, or keep them for `wandb sync`."""


@dataclass(frozen=True, kw_only=True, config=_RULES)
class Config:
    """The settings of a whole run, which `load_config` validates.

    A run needs `policy` and `algo`. It also needs `env` or `harness`, unless it trains only on
    files.
    """

    env: EnvConfig | None = None
    harness: HarnessConfig | None = None
    policy: PolicyConfig
    algo: AlgoConfig
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**32)] = 0
    """The random seed of the whole run."""
    steps: Count = 100
    """The steps of the main stage, which is RL unless `algo` is `dpo`, `dmpo`, `sft` or `judge`."""
    devices: Annotated[Size, Field(le=65_536)] | None = None
    """The devices on each host, which are virtual on a CPU. The default is every accelerator, or
    one CPU. The total over all hosts must divide the number of rows in each update.
    """
    shard: StrictBool = False
    """Whether to spread the weights and the optimiser's state over all devices."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type of the operands of matmuls. `auto` depends on the device."""
    deterministic: StrictBool = False
    """Whether a GPU must train with kernels that add in a fixed order, as a CPU always does."""
    compile: Literal["auto", "steps", "rollouts", "model"] = "auto"
    """How much of RL runs as one program."""
    checkpoint_every: Size = 10
    """The steps between checkpoints."""
    keep_checkpoints: StrictBool = False
    """Whether to keep every checkpoint, and not only those that a run always keeps."""
    micro_batch_tokens: Size | None = None
    """The tokens in a backward pass on one device, raised if one sequence or pair needs more. The
    default is 512 on a CPU, and otherwise what fits in the spare memory. It changes the memory that
    is used, and not the gradient.
    """
    order: tuple[Literal["sft", "preference", "rl"], ...] = ("sft", "preference", "rl")
    """The order in which the stages run."""
    sft: SFTConfig = Field(default_factory=SFTConfig)
    preference: PreferenceConfig = Field(default_factory=PreferenceConfig)
    rl: RLConfig = Field(default_factory=RLConfig)
    judge: JudgeConfig = Field(default_factory=JudgeConfig)
    evolution: EvolutionConfig = Field(default_factory=EvolutionConfig)
    replay: ReplayConfig = Field(default_factory=ReplayConfig)
    curriculum: CurriculumConfig = Field(default_factory=CurriculumConfig)
    rollout: RolloutConfig = Field(default_factory=RolloutConfig)
    eval: EvalConfig = Field(default_factory=EvalConfig)
    monitor: MonitorConfig = Field(default_factory=MonitorConfig)
    checklist: ChecklistConfig = Field(default_factory=ChecklistConfig)
    gate: dict[str, Threshold] = Field(default_factory=dict)
    endpoint: EndpointConfig = Field(default_factory=EndpointConfig)
    wandb: WandbConfig = Field(default_factory=WandbConfig)
    mlflow: MLflowConfig = Field(default_factory=MLflowConfig)
    # Not a key. Each setting that was read from a variable, with what was written and its value.
    references: tuple[tuple[str, Any, Any], ...] = dataclasses.field(default=(), compare=False)

    @property
    def plan(self) -> dict[str, int]:
        """The steps of each stage that runs, in order."""
        main = self.algo.stage
        steps = {"sft": self.sft.steps, "preference": self.preference.steps, main: self.steps}
        order = *self.order, "judge"  # last, since a judge is no longer a policy
        return {name: steps[name] for name in order if name == main or steps.get(name)}

    def stage(self, name: str) -> StageConfig:
        section: StageConfig = getattr(self, name)
        return section

    @property
    def eval_temperature(self) -> float:
        """By default, evaluation samples from the policy that RL trains."""
        return self.rl.temperature if self.eval.temperature is None else self.eval.temperature

    @property
    def task_source(self) -> EnvConfig | HarnessConfig | None:
        """Where its episodes are played."""
        return self.env or self.harness

    @model_validator(mode="after")
    def _check(self) -> Self:
        main, own_algo = self.algo.stage, self.preference.algo
        if main in ("sft", "preference") and getattr(self, main).steps:
            raise ValueError(f"with algo={self.algo.name}, set steps and leave {main}.steps at 0")
        if main == "preference" and own_algo:
            raise ValueError(f"with algo={self.algo.name}, leave preference.algo out")
        if self.preference.steps and (own_algo is None or own_algo.stage != "preference"):
            raise ValueError("preference.steps needs preference.algo, such as dpo or dmpo")
        wanted = {main, *(name for name in ("sft", "preference") if getattr(self, name).steps)}
        wanted -= {"judge"}
        if len(set(self.order)) < len(self.order) or wanted - set(self.order):
            raise ValueError(f"order must name each of {', '.join(sorted(wanted))} once")
        if self.rl.shuffle_rewards and self.replay.episodes:
            raise ValueError("replay would learn from true successes, and spoil rl.shuffle_rewards")
        if any(self.stage(name).schedule == MASTERY for name in STAGE_NAMES if name != "rl"):
            raise ValueError("the mastery schedule reads pass rates, which only the rl stage has")
        if self.env and self.harness:
            raise ValueError("set env or harness, and not both")
        if self.eval.sets and not self.env:
            raise ValueError("eval.sets change the run's env, which is missing")
        if main == "rl" and self.task_source is None:
            raise ValueError(f"env is missing, and {self.algo.name} needs one or a harness")
        return self
