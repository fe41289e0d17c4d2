"""Clients that stream seeded completions through the Ingress, and compare each with its undisturbed text."""

import itertools
import threading
import time

import openai
import requests

from tests.e2e.cluster import API_KEY, INGRESS, wait_for

_TOPICS = ("the sea", "a robot", "winter", "a library", "two cats", "the moon", "a train", "an old map")
_TOKENS = 64


def client_of(release, key=API_KEY):
    headers = {"Host": release.host}
    return openai.OpenAI(base_url=f"{INGRESS}/v1", api_key=key, default_headers=headers, max_retries=0, timeout=300)


def status(release, path):
    return requests.get(INGRESS + path, headers={"Host": release.host}, timeout=30).status_code


def await_ingress(release):
    """Helm does not wait for the ingress controller to load a new route."""
    wait_for("the Ingress answers", lambda: status(release, "/health") == 200, 120)


def stream(release, client, case):
    """The text, and the longest wait for a piece of it."""
    pieces, times, reason = [], [time.monotonic()], None
    for chunk in client.completions.create(
        model=release.values["model"]["name"],
        prompt=f"Here is a story about {_TOPICS[case]}.",
        seed=case,
        temperature=1,
        max_tokens=_TOKENS,
        stream=True,
        extra_body={"ignore_eos": True},
    ):
        pieces.append(chunk.choices[0].text)
        times.append(time.monotonic())
        reason = chunk.choices[0].finish_reason
    assert reason == "length", f"the stream ended early, after {pieces}"
    return "".join(pieces), max(later - earlier for earlier, later in itertools.pairwise(times))


def assert_token_by_token(release):
    messages, times = [{"role": "user", "content": "Tell me a long story."}], []
    for chunk in client_of(release).chat.completions.create(
        model=release.values["model"]["name"], messages=messages, stream=True, temperature=0, max_tokens=100
    ):
        if chunk.choices[0].delta.content:
            times.append(time.monotonic())
    # A buffer would deliver the chunks in a few bursts.
    apart = sum(later - earlier > 0.001 for earlier, later in itertools.pairwise(times))
    print(f"  100 tokens came in {len(times)} chunks over {times[-1] - times[0]:.1f} s, {apart} after a gap")
    assert len(times) >= 90 and apart >= 75


def assert_routes_retrieval(release):
    """Only the gateway asks for a key. The controller answers a path that it does not route with a 404."""
    assert [status(release, path) for path in ("/rerank", "/v2/rerank", "/score")] == [401] * 3
    assert [status(release, path) for path in ("/metrics", "/livez", "/readyz")] == [404] * 3


def undisturbed_texts(release):
    with client_of(release) as client:
        texts = [stream(release, client, case)[0] for case in range(len(_TOPICS))]
    assert len(set(texts)) == len(texts)
    return texts


class Load:
    """On leaving it, every stream must have ended with its expected text. The clients never retry.

    With `across_releases`, a stream may instead have the whole text that the release gives at the end, since a new
    release can compute other bits. A stream that moved between the two would have neither.
    """

    def __init__(self, release, expected, clients, across_releases=False):
        self._release, self._expected = release, expected
        self._across_releases, self._others = across_releases, set()
        self.clients = clients  # may be lowered while it runs
        self._pauses, self._failures = [], []
        self._threads = [threading.Thread(target=self._run, args=[number]) for number in range(clients)]

    def _run(self, number):
        with client_of(self._release) as client:
            for turn in itertools.takewhile(lambda _: number < self.clients, itertools.count(number)):
                case = turn % len(self._expected)
                try:
                    text, pause = stream(self._release, client, case)
                    if text != self._expected[case]:
                        assert self._across_releases, f"{text!r} is not {self._expected[case]!r}"
                        self._others.add((case, text))
                    self._pauses.append(pause)
                except Exception as error:
                    self._failures.append(f"{time.strftime('%X')} {error!r}")
                    time.sleep(1)

    def await_round(self):
        goal = len(self._pauses) + self.clients
        wait_for("a round of streams", lambda: len(self._pauses) >= goal or self._failures)

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind, *_):
        self.clients = 0
        for thread in self._threads:
            thread.join()
        if self._others and kind is None:
            self._failures += self._others - set(enumerate(undisturbed_texts(self._release)))
        longest = max(self._pauses, default=0)
        print(
            f"  {len(self._pauses)} streams were exact and {len(self._failures)} failed; longest wait {longest:.1f} s"
        )
        if kind is None:
            assert self._pauses and not self._failures, self._failures[:5]
