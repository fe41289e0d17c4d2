"""`octavo bench`."""
