"""The ways in which models write tool calls: how each is read, enforced, and learnt from a chat template."""
