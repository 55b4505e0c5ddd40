# Granite 4.0 350M, which was trained to call tools, on the tasks and the step of bfcl-smollm.
extends: bfcl-smollm
policy:
  name: ibm-granite/granite-4.0-350m
rollout:
  turn_tokens: 128
