"""A choice's logprobs, as the objects that Python callers get or packed for a reply."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any

from octavo_api.requests.outputs import Logprob
from octavo_api.requests.sampling_params import SamplingParams
from octavo_api.text.tokenization.tokenizer import Tokenizer
from octavo_proto import engine_pb2 as pb


class PackingParams(SamplingParams):
    """Parameters whose results hold PackedLogprobs in place of lists. They cannot be cumulative."""


def entry_of(token: int, logprobs: pb.Logprobs, tokenizer: Tokenizer) -> dict[int, Logprob]:
    """The token itself, then the likeliest ones."""
    text_of = tokenizer.token_text
    entry = {token: Logprob(logprob=logprobs.logprob, rank=logprobs.rank, decoded_token=text_of(token))}
    likeliest = zip(logprobs.top_tokens, logprobs.top_logprobs, strict=True)
    for rank, (other, logprob) in enumerate(likeliest, start=1):
        entry[other] = Logprob(logprob, rank, text_of(other))
    return entry


class PackedLogprobs(Sequence[Any]):
    """Makes each entry when it is read. Millions of objects would stop the loop to be made, collected and freed."""

    def __init__(self, tokenizer: Tokenizer, of_prompt: bool = False) -> None:
        self._tokenizer = tokenizer
        self._data = bytearray()
        self._tokens = array("I")
        self._bounds = array("Q", [0])  # of the entries in the data
        self._of_prompt = of_prompt  # whose first token has None, since nothing predicts it
        if of_prompt:
            self.add(0, pb.Logprobs())

    def add(self, token: int, logprobs: pb.Logprobs) -> None:
        self._data += logprobs.SerializeToString()
        self._tokens.append(token)
        self._bounds.append(len(self._data))

    def __len__(self) -> int:
        return len(self._tokens)

    def __iter__(self) -> Iterator[Any]:
        return map(self._entry, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        places = range(len(self))[index]
        return list(map(self._entry, places)) if isinstance(places, range) else self._entry(places)

    def _entry(self, index: int) -> dict[int, Logprob] | None:
        if self._of_prompt and index == 0:
            return None
        packed = bytes(self._data[self._bounds[index] : self._bounds[index + 1]])
        return entry_of(self._tokens[index], pb.Logprobs.FromString(packed), self._tokenizer)
