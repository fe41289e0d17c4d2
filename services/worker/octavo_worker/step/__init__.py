"""Running the engine's steps: the runner, each request's row, and the parts that prepare the model's inputs."""
