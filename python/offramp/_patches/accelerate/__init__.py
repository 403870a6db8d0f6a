"""Takes Accelerate off its DeepSpeed path."""
