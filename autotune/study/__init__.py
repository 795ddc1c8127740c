"""The parent's side of a search: what to try, what to trust, and who won."""
