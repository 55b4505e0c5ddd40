"""Tokens in, tokens out: the KV cache, batching, sampling and scoring."""
