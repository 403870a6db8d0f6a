"""What `initialize` returns, with DeepSpeed's names."""
