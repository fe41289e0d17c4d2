"""Paged attention, with the same bits for a token in a prompt and when it is decoded."""
