# SHIM
# ruff: noqa
from octavo_api.text.structured_output.json_schemas import *
