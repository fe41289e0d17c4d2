"""Running the engine's steps: each request's row, a step's inputs, and its result."""
