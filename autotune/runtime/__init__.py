"""The code that a training script runs, and that every trial times."""
