extends: game-grpo
algo: sapo
rl:
  epochs: 2  # its gate acts only on a batch that is used again
  # With the game's 0.1, a mean over each episode's tokens settles on one fixed route.
  kl_coef: 0.3
