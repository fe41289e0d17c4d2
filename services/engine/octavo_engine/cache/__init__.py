"""The KV cache's bookkeeping: which blocks are free, whose they are, and which prefixes they hold."""
