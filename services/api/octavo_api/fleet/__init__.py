"""The engines behind a gateway: finding them, choosing among them, and moving requests between them."""
