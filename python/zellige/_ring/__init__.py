"""Products and attention over many devices, written once for JAX and PyTorch. docs/devices.md explains them."""
