class InvalidRequestError(ValueError):
    """The request is wrong, in the field `param`."""

    def __init__(self, param: str | None, problem: str, status: int = 400) -> None:
        super().__init__(f"{param}: {problem}" if param else problem)
        self.param = param
        self.problem = problem
        self.status = status


class ContextLengthError(InvalidRequestError):
    """The prompt does not fit the model's context. Agents compact their conversation when they are told so."""


class EngineUnavailableError(RuntimeError):
    """No engine can run the request, or the one that ran it was lost."""


class PoisonedRequestError(EngineUnavailableError):
    """The request crashes whichever replica runs it, so trying again would only do harm."""


class ModelError(RuntimeError):
    """The model computed something that cannot be sampled from, such as NaN."""


class OverloadedError(RuntimeError):
    """The queue is full, or the request's tenant holds all that it may."""
