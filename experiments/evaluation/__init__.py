"""Scoring a policy, without the training reward."""
