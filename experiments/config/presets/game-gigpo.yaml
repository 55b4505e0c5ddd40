extends: game-grpo
algo: gigpo
