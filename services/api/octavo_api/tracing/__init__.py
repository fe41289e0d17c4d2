"""OpenTelemetry. None of it is imported unless a collector is named."""
