"""The inputs and the timing of `corex-ops bench ops`."""
