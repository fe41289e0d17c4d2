"""Trains a small DSpark drafter with the `speculators` library, and compares Octavo's acceptance with the library's."""
