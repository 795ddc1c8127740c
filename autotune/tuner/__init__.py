"""Every decision of a search. It runs in the parent process, and imports no torch."""
