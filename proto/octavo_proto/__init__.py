"""The messages between Octavo's processes, and the limits that all of them agree on."""

# Raised only by a change that the previous release cannot talk to.
PROTOCOL_VERSION = 1

SECRET_METADATA_KEY = "octavo-secret-bin"

# A worker keeps a fixed-size table of each for every running request.
MAX_LOGIT_BIASES = 1024
MAX_STOP_TOKENS = 1024

HEARTBEAT_SECONDS = 0.5
