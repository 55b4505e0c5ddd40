"""The HTTP APIs, and launching a user's harness."""
