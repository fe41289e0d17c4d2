import asyncio
import itertools

from octavo_api.fleet.connection import Connection
from octavo_proto import engine_pb2 as pb
from octavo_proto.control import Entries


class ControlLink:
    """What a gateway and one engine say to each other about the control state. It lasts as long as their stream."""

    def __init__(self, connection: Connection, model_key: str) -> None:
        self._connection = connection
        self._model_key = model_key
        self._ask_ids = itertools.count(1)
        self._answers: dict[int, asyncio.Future[pb.Answer | None]] = {}
        self.close()

    @property
    def is_open(self) -> bool:
        return self._epoch is not None

    def close(self) -> None:
        self._epoch: int | None = None  # the engine's, once it has spoken
        self._standing: pb.Standing | None = None  # the last that was sent
        for ask_id in list(self._answers):
            self._resolve(ask_id, None)

    def receive(self, message: pb.Control) -> bool:
        """False if its entries are about another model."""
        if message.model not in ("", self._model_key):
            return False
        if message.is_whole or message.entries:
            self._epoch = message.epoch
        if message.is_whole:
            self._standing = None
        for answer in message.answers:
            self._resolve(answer.id, answer)
        return True

    def tell(self, entries: Entries) -> None:
        if self.is_open and entries:
            message = self._next_message()
            for key, entry in entries.items():
                message.entries[key].CopyFrom(entry)

    def report(self, old_weights: list[pb.Weights], is_busy: bool) -> None:
        standing = pb.Standing(epoch=self._epoch, old_weights=old_weights, is_busy=is_busy)
        if self.is_open and standing != self._standing:
            self._standing = standing
            self._next_message().standing.CopyFrom(standing)

    def ask(self, ask: pb.Ask) -> asyncio.Future[pb.Answer | None]:
        """Its result is None if the stream ends first."""
        ask_id = next(self._ask_ids)
        answer = self._answers[ask_id] = asyncio.get_running_loop().create_future()
        self._next_message().asks.add(id=ask_id).MergeFrom(ask)
        return answer

    def end_staging(self) -> None:
        if self.is_open:
            self._next_message().asks.add(decided=True)

    def _next_message(self) -> pb.Control:
        message = self._connection.next_message().control
        message.model = self._model_key
        return message

    def _resolve(self, ask_id: int, answer: pb.Answer | None) -> None:
        future = self._answers.pop(ask_id, None)
        if future and not future.done():
            future.set_result(answer)
