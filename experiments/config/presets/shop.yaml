# The tiny policy in the shop. It copies a novice, who tosses a coin for each judgement.
extends: sop
env:
  name: shop
  reward: dense
steps: 200
