# The teacher is the policy that `turnax train game` leaves in runs/game.
extends: game-grpo
algo: distill
rl:
  teacher: runs/game
  kl_coef: 0
