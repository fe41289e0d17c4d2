"""Matrix products that give a row the same bits in a batch of any size.

That needs one thing of a kernel: the sum over the inputs is never split. Tiles of any shape then agree, and so does
cuBLASLt. No vendor promises it, so `selection.py` checks it for every product that is used.
"""
