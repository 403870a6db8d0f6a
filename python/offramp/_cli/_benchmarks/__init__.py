"""What `offramp bench` runs. Each contender has a process of its own."""
