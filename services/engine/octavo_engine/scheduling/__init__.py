"""Which tokens each step computes. Nothing here does I/O or reads a clock."""
