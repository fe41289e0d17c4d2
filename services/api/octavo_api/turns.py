from octavo_api.loop_budget import yield_if_busy as take_turn  # SHIM

__all__ = ["take_turn"]
