"""The schema of a config, presets and overrides."""
