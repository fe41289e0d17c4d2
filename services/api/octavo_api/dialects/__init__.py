"""The HTTP APIs that the gateway speaks, a folder for each."""
