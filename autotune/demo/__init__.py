"""The job that `autotune demo` tunes."""
