# SHIM
# ruff: noqa
from octavo_api.text.structured_output.grammars import *

Speaker = OutputSyntax
