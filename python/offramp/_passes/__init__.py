"""What happens around a model's forward: its activations leave the GPU, and its blocks compile."""
