"""Cuts the host's work in a decode step with the last step's batch. See docs/steady-steps.md."""
