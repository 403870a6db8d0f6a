"""The processes of one job, and what they send each other."""
