"""One release with a chat model, an embedder and a reranker, behind one route."""

import numpy as np
import openai
import pytest

from tests.e2e.cluster import SMOL, SMOL_VALUE, model_value, uids, wait_for
from tests.e2e.load import Load, await_ingress, client_of, undisturbed_texts

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
OWN_LENGTH = {"flags": {"max-model-len": None}}
EMBEDDER_ENTRY = {
    "id": "embed",
    "model": model_value(EMBEDDER),
    "worker": OWN_LENGTH,
    "scaleToZero": {"enabled": True, "quietSeconds": 20},
}
RERANKER_ENTRY = {"id": "rerank", "model": model_value(RERANKER), "worker": OWN_LENGTH}
QUESTION = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is known for its museums.",
    "Berlin has 3.5 million inhabitants.",
    "Cod spawn off Lofoten in the winter.",
    "The river runs past the old mill.",
]


def retrieve(client):
    """The two documents that are nearest to the question."""
    reply = client.embeddings.create(model=EMBEDDER, input=[QUESTION, *DOCUMENTS])
    question, *documents = (np.array(each.embedding) for each in reply.data)
    return [DOCUMENTS[index] for index in np.argsort(np.array(documents) @ question)[-2:]]


def rerank(client, documents):
    reply = client.post("/rerank", body={"model": RERANKER, "query": QUESTION, "documents": documents}, cast_to=object)
    return documents[reply["results"][0]["index"]]


def model_behind(client, alias):
    """An embedder can rerank too."""
    body = {"model": alias, "query": QUESTION, "documents": DOCUMENTS}
    return client.post("/rerank", body=body, cast_to=object)["model"]


def answer(client):
    """A RAG client: it retrieves, reranks, and asks the chat model by its alias."""
    source = rerank(client, retrieve(client))
    messages = [{"role": "user", "content": f"{source}\n\n{QUESTION}"}]
    reply = client.chat.completions.create(model="chat", messages=messages, temperature=0, max_tokens=64)
    return reply.choices[0].message.content


def test_three_models_serve_a_rag_client_while_one_is_added_one_sleeps_and_one_goes(cpu_release):
    def listed():
        return {model.id for model in client.models.list()}

    def bystanders():
        """Their pods, and how often those have restarted."""
        pods = release.pods("api", "scaler", "engine", "worker")
        return uids(pods), sum(pod["status"]["containerStatuses"][0]["restartCount"] for pod in pods.values())

    def is_asleep():
        return not release.pods("embed-engine", "embed-worker")

    values = {"model": SMOL_VALUE, "models": [EMBEDDER_ENTRY], "aliases": {"chat": {SMOL: 1}}}
    with cpu_release("octavo-rag", values).installed() as release, client_of(release) as client:
        await_ingress(release)
        assert sorted(retrieve(client)) == sorted(DOCUMENTS[:2])
        before = bystanders()
        with Load(release, undisturbed_texts(release), 2) as load:
            load.await_round()
            release.apply("upgrade", {"models": [EMBEDDER_ENTRY, RERANKER_ENTRY]})
            assert listed() >= {SMOL, EMBEDDER, RERANKER}, "helm returned too soon"
            first = answer(client)
            print(f"  {QUESTION} {first}")
            assert "3.5 million" in first

            wait_for("the embedder sleeps, while the chat model is busy", is_asleep)
            assert EMBEDDER in listed()
            assert is_asleep()
            assert rerank(client, retrieve(client)) == DOCUMENTS[1]
            assert not is_asleep()
            assert answer(client) == first
            assert "Succeeded" in release.helm("test").stdout

            release.apply("upgrade", {"aliases": {"rank": {EMBEDDER: 1, RERANKER: 0}}})
            wait_for("the gateway has the new alias", lambda: "rank" in listed())
            assert model_behind(client, "rank") == EMBEDDER
            release.apply("upgrade", {"aliases": {"rank": {EMBEDDER: 0, RERANKER: 0.5}}})
            wait_for("the alias has its new weights", lambda: model_behind(client, "rank") == RERANKER)
            del release.values["aliases"]["rank"]

            release.apply("upgrade", {"models": [EMBEDDER_ENTRY]})
            wait_for("the gateway has dropped the reranker", lambda: RERANKER not in listed())
            with pytest.raises(openai.NotFoundError, match=EMBEDDER):
                rerank(client, DOCUMENTS)
            wait_for("its pods have gone", lambda: not release.pods("rerank-engine", "rerank-worker"))
            load.await_round()
        assert bystanders() == before
