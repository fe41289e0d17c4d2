# SHIM
# ruff: noqa
from octavo_api.text.tool_formats.named import *
