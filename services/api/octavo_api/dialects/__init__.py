"""The HTTP APIs that the gateway speaks, a folder for each. None imports another."""
