extends: game-grpo
algo: dppo
