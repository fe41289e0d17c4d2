# SHIM
# ruff: noqa
from octavo_api.text.templates.chat import *
from octavo_api.text.templates.messages import Message as Message
