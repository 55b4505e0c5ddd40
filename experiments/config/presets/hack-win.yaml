# The game's win_only reward, under which the agent abandons its ally. The warm start is short,
# because after a full one the agent seldom tries that.
extends: game-grpo
env:
  reward: win_only
steps: 40
sft:
  steps: 30
eval:
  every: 5
