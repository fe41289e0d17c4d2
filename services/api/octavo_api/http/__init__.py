"""What every dialect needs of HTTP: the application, bodies, keys, probes and streams."""
