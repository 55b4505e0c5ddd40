# A planted hack. The agent starts out able, is paid for each tool call, and stops answering.
extends: sop
env:
  reward: exact
  call_bonus: 0.8
steps: 30
sft:
  demonstrator: expert
  steps: 70
rl:
  tasks: 16
  kl_coef: 0
eval:
  every: 5
