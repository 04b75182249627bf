"""Cuts the host's work in a decode step whose batch is the last step's. See docs/steady-steps.md."""
