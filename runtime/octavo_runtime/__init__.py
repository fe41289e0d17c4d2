"""What every service needs to start and stop: settings, addresses, model files and the process's life. Internal."""

__version__ = "0.3.0"
