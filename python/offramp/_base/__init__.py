"""What every layer needs: PyTorch's internals, the config, logging, and the machine's memory."""
