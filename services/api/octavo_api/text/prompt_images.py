"""The images of one prompt, from its text to the runs of tokens that an engine is told of."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from octavo_api.errors import InvalidRequestError
from octavo_proto import engine_pb2 as pb

MAX_SENT_BYTES = 512 << 20  # of a prompt's files times its choices, since each takes them to its engine


class Layout(NamedTuple):
    text: str  # replaces the placeholder. It has the image token once for each run.
    num_runs: int
    run_length: int
    columns: int = 0  # of the image's grid of tokens, for a model whose positions have two dimensions


class Layouts(Protocol):
    placeholder: str  # the token that a template writes for an image
    in_text: str  # all that it writes
    token: str  # that an embedding replaces

    def of(self, width: int, height: int) -> Layout: ...


class Picture(NamedTuple):
    data: bytes
    digest: bytes
    layout: Layout


@dataclass(frozen=True)
class PromptImages:
    pictures: list[Picture]
    layouts: Layouts
    token_id: int
    field: str  # for errors

    def laid_out(self, text: str) -> str:
        """In the text, and not among its tokens, since a layout's line breaks may merge with their neighbours."""
        first, *rest = text.split(self.layouts.placeholder, maxsplit=len(self.pictures) + 1)
        if len(rest) != len(self.pictures):
            raise self._mismatch(text.count(self.layouts.placeholder), self.layouts.placeholder)
        return first + "".join(picture.layout.text + after for picture, after in zip(self.pictures, rest, strict=True))

    def with_runs(self, tokens: list[int]) -> list[int]:
        """From the tokens of a text that was laid out."""
        lengths = [picture.layout.run_length for picture in self.pictures for _ in range(picture.layout.num_runs)]
        if (found := tokens.count(self.token_id)) != len(lengths):
            raise self._mismatch(found, self.layouts.token)
        expanded: list[int] = []
        copied = 0
        for length in lengths:
            place = tokens.index(self.token_id, copied)
            expanded += tokens[copied:place] + [self.token_id] * length
            copied = place + 1
        return expanded + tokens[copied:]

    def check_choices(self, n: int) -> None:
        num_bytes = sum(len(picture.data) for picture in self.pictures)
        if n * num_bytes > MAX_SENT_BYTES:
            most = MAX_SENT_BYTES // num_bytes
            raise InvalidRequestError("n", f"it is {n}, and with {num_bytes} bytes of images the most is {most}")

    def write(self, request: pb.Request, tokens: list[int]) -> None:
        """`tokens` have their runs."""
        end = 0
        for data, digest, layout in self.pictures:
            image = request.images.add(digest=digest, data=data, run_length=layout.run_length, columns=layout.columns)
            for _ in range(layout.num_runs):
                image.starts.append(tokens.index(self.token_id, end))
                end = image.starts[-1] + layout.run_length

    def _mismatch(self, count: int, token: str) -> InvalidRequestError:
        problem = f"the prompt has {token} {count} time(s), for {len(self.pictures)} image(s)"
        return InvalidRequestError(self.field, problem)
