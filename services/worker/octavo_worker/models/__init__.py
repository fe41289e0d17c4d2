"""Model families. Each is one file: its config.json, its size, and the names of its layers' tensors.

Nothing here imports torch or transformers, so that a model that we cannot run is refused at once.
"""
