"""Who sends a request, and what each sender may hold of this gateway at once."""

import hashlib
import hmac
from dataclasses import dataclass

from octavo_api.errors import OverloadedError
from octavo_api.settings import HttpSettings, TenantEntry

_SMALL_REQUEST_BYTES = 1 << 20  # is never refused for its size, since many clients may share a tenant
# No text has this byte in UTF-8, so a client of a gateway with no keys cannot spell a tenant's salt.
_SCOPED = b"\xff"


@dataclass(eq=False)
class Tenant:
    name: str  # empty on a server with no keys
    max_bytes: int
    max_requests: int | None = None
    cache_scope: bytes = b""  # only requests of the same scope share cached prefixes
    num_requests: int = 0
    num_bytes: int = 0


class Claim:
    """One request's share of what its tenant may hold."""

    def __init__(self, tenant: Tenant) -> None:
        if tenant.max_requests is not None and tenant.num_requests >= tenant.max_requests:
            cap = f"{tenant.max_requests} requests in flight"
            raise OverloadedError(f"tenant {tenant.name} is at its cap of {cap}, so try again when one has ended")
        self.tenant = tenant
        self._num_bytes = 0
        tenant.num_requests += 1

    def reserve(self, num_bytes: int) -> None:
        """Count memory that the request holds until it ends. A request that is alone always gets it."""
        tenant = self.tenant
        self._num_bytes += num_bytes
        tenant.num_bytes += num_bytes
        is_alone = self._num_bytes == tenant.num_bytes
        if tenant.num_bytes > tenant.max_bytes and self._num_bytes > _SMALL_REQUEST_BYTES and not is_alone:
            limit = f"{tenant.max_bytes} bytes (--tenant-memory-bytes)"
            raise OverloadedError(f"this tenant's requests in flight hold more than {limit}, so try again shortly")

    def release(self) -> None:
        self.tenant.num_requests -= 1
        self.tenant.num_bytes -= self._num_bytes


def scoped_salt(scope: bytes, cache_salt: str) -> bytes:
    """It decides whose cached prefixes, encoded images and compiled grammars a request can hit.

    `scope` is the tenant's, and is empty where there are no keys. `cache_salt` divides it further.
    """
    salt = cache_salt.encode(errors="replace")
    return _SCOPED + hashlib.sha256(scope + salt).digest() if scope else salt


def _cache_scope(kind: str, name: str) -> bytes:
    return hashlib.sha256(f"{kind} {name}".encode()).digest()


class Tenants:
    def __init__(self, settings: HttpSettings) -> None:
        max_bytes = settings.tenant_memory_bytes
        self._by_key: dict[bytes, Tenant] = {}
        for name, fields in settings.tenants.items():
            entry = TenantEntry.model_validate(fields)
            scope = _cache_scope("shared", entry.shared_cache) if entry.shared_cache else _cache_scope("tenant", name)
            tenant = Tenant(name=name, max_bytes=max_bytes, max_requests=entry.max_requests, cache_scope=scope)
            for key in entry.api_key:
                self._by_key[key.encode()] = tenant
        # By its place, since anyone can read the metrics and could test guesses against a hash.
        for place, key in enumerate(settings.api_key, start=1):
            scope = _cache_scope("key", key)  # not its place, which another key may take while the cache lives on
            self._by_key.setdefault(key.encode(), Tenant(name=f"key-{place}", max_bytes=max_bytes, cache_scope=scope))
        self._anyone = None if self._by_key else Tenant(name="", max_bytes=max_bytes)
        self.admin = self._anyone  # where there is no key of either kind
        if settings.admin_key:  # it has no cap, since a pause may fill any other tenant's
            self.admin = Tenant(name="(admin)", max_bytes=max_bytes, cache_scope=_cache_scope("admin", ""))
            self._by_key |= dict.fromkeys(map(str.encode, settings.admin_key), self.admin)

    @property
    def requires_key(self) -> bool:
        return self._anyone is None

    def all(self) -> list[Tenant]:
        return list(dict.fromkeys(filter(None, (self._anyone, *self._by_key.values()))))

    def find(self, authorization: str) -> Tenant | None:
        """By the value of a request's Authorization header."""
        scheme, _, token = authorization.partition(" ")
        given = token.encode("latin-1")
        # Every key is compared, so that the time taken does not tell which one matched.
        matches = [tenant for key, tenant in self._by_key.items() if hmac.compare_digest(given, key)]
        return matches[0] if matches and scheme.lower() == "bearer" else self._anyone
