"""What `compile_for_gpu.py` launches: the published shapes' widths, on weights that are never written."""

from tests.support.gpu_launches import basic, cut_models, products, recurrent, sparse, streams

SETS = basic.SETS | products.SETS | recurrent.SETS | sparse.SETS | streams.SETS | cut_models.SETS
GROUPS = {
    "all": [name for name in SETS if name not in ("unfit", *cut_models.SETS)],
    "cut-models": list(cut_models.SETS),
}
