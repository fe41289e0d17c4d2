from octavo_api.app import create_app  # SHIM

__all__ = ["create_app"]
