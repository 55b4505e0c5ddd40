# What all methods share in `turnax reproduce algorithms`. Extend it to add a method of your own.
# A brief imitation of the expert solves about 60% of the boards, and RL starts from there.
env: sokoban
policy:
  name: tiny
  width: 32
  heads: 2
algo: grpo
steps: 600
checkpoint_every: 600
curriculum: off
sft:
  demonstrator: expert
  episodes: 1000
  steps: 300
  batch_size: 64
  learning_rate: 3.0e-3
rl:
  tasks: 16
  minibatches: 4  # so that three updates in four are off-policy, and the losses differ
  learning_rate: 6.0e-4
  schedule: linear
  kl_coef: 0.0  # or its weight would count for more beside advantages that are smaller
rollout:
  history: 0
eval:
  every: 50
  tasks: 1000
monitor:
  tasks: 0
  groups: 1
