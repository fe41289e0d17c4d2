# SHIM
# ruff: noqa
from octavo_api.text.prompt_images import *
