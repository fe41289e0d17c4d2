# SHIM
# ruff: noqa
from octavo_api.text.tokenization.special_tokens import *

Frame = InputTemplate
