"""What every dialect needs of HTTP: routes, bodies, keys, errors, probes and streams."""
