"""Model families. Each is one file: the fields of its config.json, and how its model is built from layers."""
