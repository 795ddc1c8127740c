"""The parent's side of a search: what to try, when to stop, and who won."""
