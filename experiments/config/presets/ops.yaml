# The tiny policy on 20 alerts. It copies a novice, who knows the fixes and rarely verifies.
extends: sop
env:
  name: ops
  horizon: 20
steps: 100
sft:
  batch_size: 16
  episodes: 256
rl:
  tasks: 16
