"""A policy and tasks in, a `Trajectory` out: compiled, hosted or recorded."""
