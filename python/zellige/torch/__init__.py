"""Drop-ins for PyTorch's attention functions. `import zellige` does not import this, or PyTorch."""
