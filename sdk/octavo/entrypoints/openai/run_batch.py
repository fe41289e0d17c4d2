"""`octavo run-batch`, under the name that vLLM's launch scripts use."""

import sys

from octavo._cli import main

if __name__ == "__main__":
    main(["run-batch", *sys.argv[1:]])
