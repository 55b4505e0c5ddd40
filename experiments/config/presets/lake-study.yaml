# The same design on FrozenLake. The policy copies random moves, which teaches it only the four
# words, so here RL has to find everything else.
extends: sokoban-study
env: lake
sft:
  demonstrator: random
  episodes: 64
  steps: 100
  batch_size: 16
  learning_rate: 5.0e-3
rl:
  learning_rate: 1.5e-3
