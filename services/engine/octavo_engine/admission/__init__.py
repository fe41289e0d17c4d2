"""What a request waits for before the scheduler has it. Nothing here does I/O or reads a clock."""
