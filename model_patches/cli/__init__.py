"""The `corex-ops` command."""
