"""Which tokens may come next in a request that has a grammar, bad words or a thinking budget."""

import logging
import time
from array import array

import numpy as np

from octavo_proto.steps import NewRequest
from octavo_runtime.errors import first_line
from octavo_worker.readouts import mask_memory
from octavo_worker.readouts.bad_words import BadWords
from octavo_worker.readouts.grammars import GrammarError, Parser
from octavo_worker.readouts.masks import has_token, mask_of
from octavo_worker.readouts.thinking import Thought

log = logging.getLogger(__name__)

# The budget, in CPU time. Each token earns SECONDS_A_TOKEN, and what is not spent is saved, up to SECONDS_SAVED.
SECONDS_A_TOKEN = 0.1
SECONDS_SAVED = 0.5
OVER_BUDGET = (
    f"the grammar is too slow: finding the tokens that it allows may take {SECONDS_A_TOKEN:g} s a token on average, "
    f"and {SECONDS_SAVED:g} s at once. Make it less ambiguous, or match more of it with regular expressions"
)

_SLICE_SECONDS = 0.002  # of reading a resumed request's output, before others have their turn
_SLOW_SECONDS = 0.0015  # JSON's masks take a tenth of this on average
_NEWEST_SHARE = 0.2  # of the running average


def needs_guide(request: NewRequest) -> bool:
    return bool(request.grammar or request.sampling.bad_words or request.sampling.thinking)


class Guide:
    """It follows from the output alone, and so is rebuilt wherever the request resumes.

    The step thread adds a token and then leaves the guide to another thread, which calls `work` up to an outcome.
    """

    def __init__(self, request: NewRequest, parser: Parser | None, vocab_size: int) -> None:
        sampling = request.sampling
        self.request_id = request.id
        self.tenant = request.tenant
        self.call = request.call
        self.mask: np.ndarray | None = None  # the tokens that may come next, once they are known
        self.failure = ""  # why the request cannot go on
        self.is_started = False  # it has been handed over for its next mask
        self.is_settled = False  # it has a mask or a failure, and the other thread has let go of it
        self._vocab_size = vocab_size
        self._parser = parser
        self._bad_words = BadWords(sampling.bad_words, vocab_size) if sampling.bad_words else None
        self._thought = Thought(sampling.thinking) if sampling.thinking else None
        self._allowed = mask_of(sampling.allowed_tokens or slice(sampling.vocab_limit or vocab_size), vocab_size)
        self._not_stops = ~mask_of(sampling.stop_tokens, vocab_size)
        self._min_tokens = sampling.min_tokens
        self._output = array("I", request.tokens[request.prompt_length :])
        self._num_read = 0  # of the output
        self._seconds_left = SECONDS_SAVED
        self._num_bytes = 0
        self.usual_seconds = _NEWEST_SHARE * parser.first_mask_seconds if parser else 0.0

    @property
    def has_outcome(self) -> bool:
        return self.mask is not None or bool(self.failure)

    @property
    def is_slow(self) -> bool:
        return self.usual_seconds > _SLOW_SECONDS

    def add(self, token: int) -> None:
        self._output.append(token)
        self.mask = None
        self.is_started = False
        self.is_settled = False

    def abandon(self) -> None:
        self.failure = "the request has ended"

    def work(self) -> float:
        """Do the next piece of the work for a mask, and return the CPU time that it took."""
        if self.failure:
            return 0.0
        started = time.thread_time()
        touched_before = mask_memory.touched_bytes()
        mask = None
        try:
            if self._read_output(until=started + _SLICE_SECONDS):
                mask = self._next_mask()
        except GrammarError as error:
            self.failure = str(error)
        except Exception as error:  # or else the request would wait for ever
            if not self.failure:
                log.exception("could not compute a mask")
                self.failure = first_line(error)
        spent = time.thread_time() - started
        self.usual_seconds += _NEWEST_SHARE * (spent - self.usual_seconds)
        self._seconds_left -= spent
        new_bytes = mask_memory.touched_bytes() - touched_before
        self._num_bytes += new_bytes
        if self._seconds_left < 0:
            self.failure = OVER_BUDGET
        elif new_bytes and not mask_memory.may_hold(self.tenant, holder=self, num_bytes=self._num_bytes):
            self.failure = mask_memory.TOO_LARGE
        else:
            self.mask = mask
        return spent

    def _read_output(self, until: float) -> bool:
        """False if the time ran out first."""
        followers = [each for each in (self._parser, self._bad_words, self._thought) if each]
        while self._num_read < len(self._output):
            for follower in followers:
                follower.add(self._output[self._num_read])
            self._num_read += 1
            self._seconds_left = min(self._seconds_left + SECONDS_A_TOKEN, SECONDS_SAVED)
            if self._num_read < len(self._output) and time.thread_time() > until:
                return False
        return True

    def _next_mask(self) -> np.ndarray:
        grammatical = self._parser.next_mask() if self._parser else None
        forced = self._thought.forced_token() if self._thought else None
        # A grammar lets no thought end in the middle of a character.
        if forced is not None and (grammatical is None or has_token(grammatical, forced)):
            return mask_of([forced], self._vocab_size)
        mask = self._allowed if grammatical is None else grammatical & self._allowed
        if self._bad_words:
            mask = mask & ~self._bad_words.banned()
        if not self._may_stop(mask):
            mask = mask & self._not_stops
        if not mask.any():
            raise GrammarError("no token that is allowed can continue the output")
        return mask

    def _may_stop(self, mask: np.ndarray) -> bool:
        if self._parser and not self._parser.is_complete():
            return False
        # min_tokens gives way when nothing but the end is allowed.
        return len(self._output) >= self._min_tokens or not (mask & self._not_stops).any()
