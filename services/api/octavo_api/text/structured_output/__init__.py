"""The grammars that constrain an output. They are written and checked here, and the worker enforces them."""
