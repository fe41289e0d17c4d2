"""Speculative decoding: proposing several draft tokens and checking them in one step.

A draft token is accepted only if it is the very token that is sampled at its position, and noise depends on the
position alone, so speculation changes the speed and nothing else.
"""
