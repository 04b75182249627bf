"""What setup.py needs to compile kernels/. It is not installed."""
