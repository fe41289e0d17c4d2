"""`octavo run-batch`."""
