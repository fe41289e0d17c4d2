"""The recurrent layers on tensor cores, in chunks of 16 tokens that are fixed by position.

A row of a chunk depends only on the matrix before the chunk and on the rows above it. So a decoded token is computed as
the last row of its unfinished chunk, and has the bits that it has in a prompt.

A step launches `convolve`, `prepare`, `remember`, `scan` and `gated_norm`. Only `remember` and `scan` write to states,
and what one of their programs writes, no other program of that kernel reads. Only `convolve` writes to the log.
"""
