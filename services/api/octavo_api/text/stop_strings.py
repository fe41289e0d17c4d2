# SHIM
# ruff: noqa
from octavo_api.text.tokenization.detokenizer import *
