extends: game-grpo
algo: score_centering
