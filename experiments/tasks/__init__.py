"""Opening, running and checking any environment or task file."""
