"""Guessing several tokens ahead, which changes the speed and never the tokens."""
