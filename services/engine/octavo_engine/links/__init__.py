"""The engine's two links: to its gateways, and to its worker."""
