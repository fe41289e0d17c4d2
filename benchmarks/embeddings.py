"""Octavo over HTTP beside sentence-transformers in this process. It needs the Python that `make clients` installs."""

import random
from functools import partial

from sentence_transformers import SentenceTransformer

from benchmarks.common import timed
from tests.support.pooling import MINILM
from tests.support.servers import Server

WORDS = "the a river mill runs past old town where people buy bread and fish in winter before boats leave harbour"


def main():
    chance = random.Random(0)
    sentences = [" ".join(chance.choices(WORDS.split(), k=chance.randint(5, 30))) + "." for _ in range(2000)]
    reference = SentenceTransformer(MINILM, device="cpu")
    with Server("serve", MINILM, "--device", "cpu") as server:
        embed = partial(server.client.embeddings.create, model=MINILM)
        embed(input=sentences[:100])
        reference.encode(sentences[:100])
        for _ in range(3):
            _, ours = timed(lambda: embed(input=sentences))
            _, theirs = timed(lambda: reference.encode(sentences))
            print(f"Octavo {ours:.2f} s, sentence-transformers {theirs:.2f} s: {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
