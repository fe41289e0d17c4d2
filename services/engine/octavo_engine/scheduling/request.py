from octavo_engine.request import Request  # noqa: F401  # SHIM
