"""A served model: its answers through an OpenAI-compatible API, and whether it gets the trained ids."""
