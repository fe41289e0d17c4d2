"""Sampling and logprobs, with many programs for each row."""
