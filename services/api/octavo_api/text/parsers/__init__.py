"""From a model's output to a message: its reasoning, its content and its tool calls."""
