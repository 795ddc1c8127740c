"""The user's job inside a trial process: its factories, and its training loop."""
