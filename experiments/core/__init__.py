"""Errors, files, seeds, devices, hosts, plug-in loading and statistics."""
