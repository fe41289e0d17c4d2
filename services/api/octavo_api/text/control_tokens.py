# SHIM
# ruff: noqa
from octavo_api.text.templates.control_tokens import *
