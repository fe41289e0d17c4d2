# SHIM
# ruff: noqa
from octavo_runtime.text_files import *
