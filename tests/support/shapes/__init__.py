"""The tiny models' configs. `tiny_models.py` gathers these files' `SHAPES`, `NESTED` and `EXPERT_FAMILIES`."""
