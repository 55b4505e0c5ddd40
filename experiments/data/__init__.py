"""Trajectory and preference files."""
