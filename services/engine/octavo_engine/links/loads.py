"""What the worker must load before a request can run: its images, encoded, and its adapter. Both are opaque here.

The worker keeps a request's images until it ends, since a preempted request computes them again. So requests wait here
while its room for images is taken. It encodes one image at a time. Tenants take turns at both.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from octavo_engine.scheduling.request import Request
from octavo_proto import engine_pb2 as pb
from octavo_proto.steps import AdapterSource, Image, ImageSource, Load, Loaded

_SPARE_ADAPTERS = 16  # that stay loaded although no request uses them

_Key = tuple[bytes, int]  # a digest, and an image's tokens; 0 for an adapter


@dataclass(eq=False)
class _Item:
    id: int
    key: _Key
    unsent: Load | None = None
    is_loaded: bool = False
    users: dict[int, Request] = field(default_factory=dict)  # by request id

    @property
    def tokens(self) -> int:
        return self.key[1]


def _key_of(image: pb.Image) -> _Key:
    return image.digest, len(image.starts) * image.run_length


def _keys_of(message: pb.Request) -> frozenset[_Key]:
    return frozenset(map(_key_of, message.images))


class _Line:
    """Requests by tenant, both in the order of their turns."""

    def __init__(self) -> None:
        self._tenants: OrderedDict[str, OrderedDict[int, Request]] = OrderedDict()

    def first(self) -> Request | None:
        requests = next(iter(self._tenants.values()), None)
        return next(iter(requests.values())) if requests else None

    def join(self, request: Request) -> None:
        self._tenants.setdefault(request.tenant, OrderedDict())[request.id] = request

    def end_turn(self, request: Request) -> None:
        self._tenants[request.tenant].move_to_end(request.id)
        self._tenants.move_to_end(request.tenant)

    def leave(self, request: Request) -> None:
        requests = self._tenants.get(request.tenant)
        if requests and requests.pop(request.id, None) and not requests:
            del self._tenants[request.tenant]


class Loads:
    """`start` gets each request once all that it needs is loaded.

    `fail` gets the id of one whose load failed, the cause, and whether that is the server's fault.
    """

    def __init__(
        self,
        image_tokens: int,
        send: Callable[[Load], None],
        ids: Iterator[int],
        start: Callable[[Request], None],
        fail: Callable[[int, str, bool], None],
    ) -> None:
        self._image_tokens = image_tokens
        self._send = send
        self._start = start
        self._fail = fail
        self._ids = ids  # 0 means no adapter
        self._by_key: dict[_Key, _Item] = {}
        self._loading: dict[int, _Item] = {}  # by id
        self._spares: dict[_Item, None] = {}  # loaded and unused, least recently used first
        self._tokens_in_use = 0
        self._line_for_room = _Line()
        self._line_for_encoding = _Line()  # those that had an unsent image when last looked at
        self._alike: dict[frozenset[_Key], dict[int, None]] = {}  # the ids of those without room, by their images
        # All by request id
        self._without_room: dict[int, tuple[Request, pb.Request]] = {}
        self._items: dict[int, list[_Item]] = {}
        self._passers: set[int] = set()  # those that went ahead of the line for room

    def add(self, request: Request, message: pb.Request) -> None:
        if not request.marks:
            self._start(request)
            return
        # A request on trial keeps all others from running, so it must not wait for their room.
        if request.moved or not message.images:
            self._take_on(request, message)
        elif self._may_pass(message):
            if self._without_room:
                self._passers.add(request.id)
            self._take_on(request, message)
        else:
            self._without_room[request.id] = request, message
            self._alike.setdefault(_keys_of(message), {})[request.id] = None
            self._line_for_room.join(request)
        self._advance()

    def loaded(self, answer: Loaded) -> None:
        item = self._loading.pop(answer.id)
        item.is_loaded = not answer.error
        if answer.error:
            del self._by_key[item.key]  # so that a later request tries again
        elif not item.users:
            self._retire(item)
        for request in list(item.users.values()):
            if answer.error:
                self._fail(request.id, answer.error, answer.is_model_fault)
            else:
                self._start_if_complete(request)
        self._advance()

    def release(self, request_id: int) -> None:
        if request_id in self._without_room:
            self._stop_waiting(request_id)
        elif request_id not in self._items:
            return
        self._passers.discard(request_id)
        for item in self._items.pop(request_id, ()):
            self._line_for_encoding.leave(item.users.pop(request_id))
            if not item.users:
                self._tokens_in_use -= item.tokens
                self._retire(item)
        self._advance()

    def _may_pass(self, message: pb.Request) -> bool:
        """Whether it needs no room. Passers alone do not count, or a popular image could hold its room for ever."""
        items = (self._by_key.get(key) for key in _keys_of(message))
        return all(item and item.users and next(iter(item.users)) not in self._passers for item in items)

    def _stop_waiting(self, request_id: int) -> tuple[Request, pb.Request]:
        request, message = self._without_room.pop(request_id)
        self._line_for_room.leave(request)
        keys = _keys_of(message)
        del self._alike[keys][request_id]
        if not self._alike[keys]:
            del self._alike[keys]
        return request, message

    def _take_on(self, request: Request, message: pb.Request) -> None:
        self._items[request.id] = []
        for image in message.images:
            item, is_new = self._use(request, _key_of(image))
            if is_new:
                item.unsent = Load(item.id, ImageSource(data=image.data, num_tokens=item.tokens))
            placed = Image(id=item.id, starts=list(image.starts), run_length=image.run_length, columns=image.columns)
            request.images.append(placed)
        if message.HasField("adapter"):
            adapter = message.adapter
            item, is_new = self._use(request, (adapter.digest, 0))
            request.adapter = item.id
            if is_new:  # it takes no turn, since it need not wait for any image
                item.unsent = Load(item.id, AdapterSource(adapter.digest, adapter.source, adapter.revision))
                self._load(item)
        if self._next_unsent(request):
            self._line_for_encoding.join(request)
        self._start_if_complete(request)

    def _use(self, request: Request, key: _Key) -> tuple[_Item, bool]:
        """The item, and whether it is new."""
        is_new = key not in self._by_key
        if is_new:
            self._by_key[key] = _Item(id=next(self._ids), key=key)
        item = self._by_key[key]
        self._spares.pop(item, None)
        if not item.users:
            self._tokens_in_use += item.tokens
        if request.id not in item.users:
            item.users[request.id] = request
            self._items[request.id].append(item)
        return item, is_new

    def _retire(self, item: _Item) -> None:
        if item.is_loaded:
            self._spares[item] = None
        elif item.unsent:
            del self._by_key[item.key]

    def _start_if_complete(self, request: Request) -> None:
        if all(item.is_loaded for item in self._items[request.id]):
            self._line_for_encoding.leave(request)
            self._start(request)

    def _advance(self) -> None:
        while request := self._line_for_room.first():
            _, message = self._without_room[request.id]
            keys = _keys_of(message)
            if not self._has_room_for(keys):
                break
            self._line_for_room.end_turn(request)
            for request_id in list(self._alike[keys]):  # the others, such as its call's choices, need no more room
                self._take_on(*self._stop_waiting(request_id))
        if not any(item.tokens for item in self._loading.values()):
            self._load_next_image()

    def _has_room_for(self, keys: frozenset[_Key]) -> bool:
        more = sum(key[1] for key in keys if key not in self._by_key or not self._by_key[key].users)
        return not self._tokens_in_use or self._tokens_in_use + more <= self._image_tokens

    def _load_next_image(self) -> None:
        while request := self._line_for_encoding.first():
            if item := self._next_unsent(request):
                self._line_for_encoding.end_turn(request)
                self._load(item)
                return
            self._line_for_encoding.leave(request)

    def _next_unsent(self, request: Request) -> _Item | None:
        return next((item for item in self._items[request.id] if item.unsent), None)

    def _load(self, item: _Item) -> None:
        assert item.unsent
        item.unsent.forget = self._evict()
        self._send(item.unsent)
        self._loading[item.id] = item
        item.unsent = None

    def _evict(self) -> list[int]:
        """Drop the oldest spares that there is no room for, and return their ids."""
        surplus_tokens = self._tokens_in_use + sum(item.tokens for item in self._spares) - self._image_tokens
        surplus_adapters = sum(not item.tokens for item in self._spares) - _SPARE_ADAPTERS
        evicted = []
        for item in list(self._spares):
            if (surplus_tokens if item.tokens else surplus_adapters) > 0:
                surplus_tokens -= item.tokens
                surplus_adapters -= not item.tokens
                del self._spares[item]
                del self._by_key[item.key]
                evicted.append(item.id)
        return evicted
