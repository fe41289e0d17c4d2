"""Which tokens may come next in a request that has a grammar, bad words or a thinking budget."""

import contextlib
import copy
import logging
import resource
import threading
import time
from array import array
from collections import defaultdict
from weakref import WeakKeyDictionary

import numpy as np

from octavo_proto.steps import NewRequest
from octavo_runtime.errors import first_line
from octavo_worker.kernels.sampling_tables import has_token, mask_of
from octavo_worker.readouts.grammars import GrammarError, Parser
from octavo_worker.readouts.word_rules import BadWords, Thought

log = logging.getLogger(__name__)

# The budget, in CPU time. Each token earns SECONDS_A_TOKEN, and what is not spent is saved, up to SECONDS_SAVED.
SECONDS_A_TOKEN = 0.1
SECONDS_SAVED = 0.5
OVER_BUDGET = (
    f"the grammar is too slow: finding the tokens that it allows may take {SECONDS_A_TOKEN:g} s a token on average, "
    f"and {SECONDS_SAVED:g} s at once. Make it less ambiguous, or match more of it with regular expressions"
)
# The budget in memory. llguidance has no limit for parsers together, and one can take 150 MB.
MAX_BYTES_A_TENANT = 1 << 30
_SMALL_BYTES = 4 << 20  # a parser that holds less is never failed
TOO_LARGE = (
    f"the grammar takes too much memory: those of a tenant may take {MAX_BYTES_A_TENANT >> 20} MiB as they run. "
    "Shorten the text that it prescribes, or send fewer such requests at once"
)

_SLICE_SECONDS = 0.002  # of reading a resumed request's output, before others have their turn
_SLOW_SECONDS = 0.0015  # JSON's masks take a tenth of this on average
_DRAFT_SECONDS = 0.003  # for the masks after a draft's tokens; those that are left count as rejected
_NEWEST_SHARE = 0.2  # of the running average

_lock = threading.Lock()
_holdings: defaultdict[str, WeakKeyDictionary[object, int]] = defaultdict(WeakKeyDictionary)


def touched_bytes() -> int:
    """All memory that this thread was the first to touch. What it reuses does not grow the process."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt * resource.getpagesize()


def may_hold(tenant: str, holder: object, num_bytes: int) -> bool:
    """The bytes count against the tenant for as long as the holder exists."""
    if num_bytes < _SMALL_BYTES:
        return True
    with _lock:
        _holdings[tenant][holder] = num_bytes
        return sum(_holdings[tenant].values()) <= MAX_BYTES_A_TENANT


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
        self.draft: list[int] = []  # tokens that are supposed to come next, if they are given before it starts
        self.draft_masks: list[np.ndarray] = []  # the one after each of those, as far as it got
        self.failure = ""  # why the request cannot go on
        self.is_started = False  # it has been handed over for its next mask
        self.is_settled = False  # it has a mask or a failure, and the other thread has let go of it
        self._can_take_back = True
        self._vocab_size = vocab_size
        self._parser = parser
        self._bad_words = BadWords(sampling.bad_words, vocab_size) if sampling.bad_words else None
        self._thought = Thought(sampling.thinking) if sampling.thinking else None
        self._allowed = mask_of(sampling.allowed_tokens or slice(sampling.vocab_limit or vocab_size), vocab_size)
        self._not_stops = ~mask_of(sampling.stop_tokens, vocab_size)
        self._stop_tokens = set(sampling.stop_tokens)
        self._min_tokens = sampling.min_tokens
        self._output = array("I", request.tokens[request.prompt_length :])
        self._num_read = 0  # of the output
        self._num_parsed = 0  # as many, unless the parser had to start again
        self._seconds_left = SECONDS_SAVED
        self._num_bytes = 0
        self.usual_seconds = _NEWEST_SHARE * parser.first_mask_seconds if parser else 0.0

    @property
    def has_outcome(self) -> bool:
        return self.mask is not None or bool(self.failure)

    @property
    def is_slow(self) -> bool:
        return self.usual_seconds > _SLOW_SECONDS

    @property
    def output_length(self) -> int:
        return len(self._output)

    def add(self, token: int) -> None:
        self._output.append(token)
        self.mask = None
        self.draft = []
        self.draft_masks = []
        self.is_started = False
        self.is_settled = False

    def abandon(self) -> None:
        self.failure = "the request has ended"

    def work(self) -> float:
        """Do the next piece of the work for a mask, and return the CPU time that it took."""
        if self.failure:
            return 0.0
        started = time.thread_time()
        touched_before = touched_bytes()
        mask = None
        try:
            if self._read_output(until=started + _SLICE_SECONDS):
                mask = self._next_mask(len(self._output))
        except GrammarError as error:
            self.failure = str(error)
        except Exception as error:  # or else the request would wait for ever
            if not self.failure:
                log.exception("could not compute a mask")
                self.failure = first_line(error)
        spent = time.thread_time() - started
        self.usual_seconds += _NEWEST_SHARE * (spent - self.usual_seconds)
        self._seconds_left -= spent
        if mask is not None and self.draft and self._can_take_back and not self.is_slow:
            self._follow_draft(mask)  # outside the budget, so that speculation fails no request
        new_bytes = touched_bytes() - touched_before
        self._num_bytes += new_bytes
        if self._seconds_left < 0:
            self.failure = OVER_BUDGET
        elif new_bytes and not may_hold(self.tenant, holder=self, num_bytes=self._num_bytes):
            self.failure = TOO_LARGE
        else:
            self.mask = mask
        return time.thread_time() - started

    def _read_output(self, until: float) -> bool:
        """False if the time ran out first."""
        while self._num_parsed < len(self._output):
            token = self._output[self._num_parsed]
            if self._parser:
                self._parser.add(token)
            if self._num_parsed == self._num_read:
                for rule in self._word_rules():
                    rule.add(token)
                self._num_read += 1
            self._num_parsed += 1
            self._seconds_left = min(self._seconds_left + SECONDS_A_TOKEN, SECONDS_SAVED)
            if self._num_parsed < len(self._output) and time.thread_time() > until:
                return False
        return True

    def _word_rules(self) -> list[BadWords | Thought]:
        return [rule for rule in (self._bad_words, self._thought) if rule]

    def _follow_draft(self, mask: np.ndarray) -> None:
        until = time.thread_time() + _DRAFT_SECONDS
        word_rules = copy.copy(self._bad_words), copy.copy(self._thought)
        num_added = 0
        with contextlib.suppress(GrammarError):  # if the draft is right, the next step meets this again
            for token in self.draft:
                if not has_token(mask, token):  # so it will be rejected, and what is sampled after it is dropped
                    self.draft_masks += [mask] * (len(self.draft) - num_added)
                    break
                if token in self._stop_tokens or time.thread_time() > until:
                    break
                if self._parser:
                    if not self._parser.can_take_back(token):
                        break
                    self._parser.add(token)
                for rule in self._word_rules():
                    rule.add(token)
                num_added += 1
                mask = self._next_mask(len(self._output) + num_added)
                self.draft_masks.append(mask)
        self._bad_words, self._thought = word_rules
        if num_added and self._parser and not self._parser.take_back(num_added):
            self._can_take_back = False
            self._parser.restart()
            self._num_parsed = 0

    def _next_mask(self, output_length: int) -> np.ndarray:
        grammatical = self._parser.next_mask() if self._parser else None
        forced = self._thought.forced_token() if self._thought else None
        # A grammar lets no thought end in the middle of a character.
        if forced is not None and (grammatical is None or has_token(grammatical, forced)):
            return mask_of([forced], self._vocab_size)
        mask = self._allowed if grammatical is None else grammatical & self._allowed
        if self._bad_words:
            mask = mask & ~self._bad_words.banned()
        if not self._may_stop(mask, output_length):
            mask = mask & self._not_stops
        if not mask.any():
            raise GrammarError("no token that is allowed can continue the output")
        return mask

    def _may_stop(self, mask: np.ndarray, output_length: int) -> bool:
        if self._parser and not self._parser.is_complete():
            return False
        # min_tokens gives way when nothing but the end is allowed.
        return output_length >= self._min_tokens or not (mask & self._not_stops).any()
