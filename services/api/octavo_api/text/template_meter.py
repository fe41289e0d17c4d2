# SHIM
# ruff: noqa
from octavo_api.text.templates.sandbox import *
