"""The messages between Octavo's processes, and the limits that all of them agree on."""

# Both links refuse a peer with any other. Raise it with every change to engine.proto or steps.py.
PROTOCOL_VERSION = 4

SECRET_METADATA_KEY = "octavo-secret-bin"

# A worker keeps a fixed-size table of each for every running request.
MAX_LOGIT_BIASES = 1024
MAX_STOP_TOKENS = 1024

HEARTBEAT_SECONDS = 0.5
