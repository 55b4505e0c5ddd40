extends: game-grpo
algo: ppo
