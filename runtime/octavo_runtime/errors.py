from pydantic import ValidationError


class StartupError(RuntimeError):
    """Octavo cannot start, for a reason that the user can mend. The message is one line and needs no traceback."""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def innermost(error: BaseException) -> BaseException:
    """The first error that task groups have wrapped."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def first_problem(error: ValidationError) -> tuple[str, str]:
    """The field at fault and what is wrong with it."""
    problem = error.errors()[0]
    return ".".join(map(str, problem["loc"][:1])), problem["msg"].removeprefix("Value error, ")
