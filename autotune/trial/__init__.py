"""Runs the user's code in a child process, and brings back plain data."""
