# SHIM
# ruff: noqa
from octavo_api.text.structured_output.grammar_check import *
import sys

sys.modules[__name__] = sys.modules["octavo_api.text.structured_output.grammar_check"]
