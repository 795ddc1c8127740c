"""Where probes run: in a child process, or in one child for each rank of torchrun."""
