# SHIM
from octavo_runtime.model_files import ModelFiles

config_hash = ModelFiles.config_hash
