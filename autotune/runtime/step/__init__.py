"""`make_step`: the backward pass, then the update."""
