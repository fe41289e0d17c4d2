from octavo_api.tenants import scoped_salt  # SHIM

__all__ = ["scoped_salt"]
