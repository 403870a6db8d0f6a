"""Takes Transformers off its DeepSpeed path."""
