"""From an object to its records."""
