"""`make_loader`, its workers and its caches."""
