"""Settings from a command line, a YAML file and variables, in that order of precedence."""

from octavo._flags.children import child_environment, to_arguments
from octavo._flags.help import examples
from octavo._flags.models import each_model, read_models_file
from octavo._flags.reading import from_arguments, from_keywords
from octavo._flags.report import Report, suggestion

__all__ = [
    "Report",
    "child_environment",
    "each_model",
    "examples",
    "from_arguments",
    "from_keywords",
    "read_models_file",
    "suggestion",
    "to_arguments",
]
