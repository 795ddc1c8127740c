"""The stages of a search. Each takes a deadline and returns a result."""
