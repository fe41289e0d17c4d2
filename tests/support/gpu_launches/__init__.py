"""What `compile_for_gpu.py` launches: the published shapes' widths, on weights that are never written."""

from tests.support.gpu_launches import basic, products, recurrent, sparse, streams

SETS = basic.SETS | products.SETS | recurrent.SETS | sparse.SETS | streams.SETS
ALL = [name for name in SETS if name != "unfit"]
