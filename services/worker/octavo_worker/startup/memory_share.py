# SHIM
import sys

from octavo_worker.startup import memory

sys.modules[__name__] = memory
