"""A run folder, and what is read from it: metrics, checkpoints, alarms and the report."""
