"""A request from its parameters to its results, the same for HTTP and for Python callers."""
