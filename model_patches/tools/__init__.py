"""The commands, and what they run."""
