"""Compiles the real programs for an H100 without one, and works out their cost on paper."""
