"""Weights, tokenizers and chat templates."""
