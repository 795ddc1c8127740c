"""`cache: prefix` and `cache: disk`: what reading a sample does before its first random draw."""
