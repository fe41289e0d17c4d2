"""sentence-transformers as the reference, and LangChain as a client, for the published MiniLM models."""

import numpy as np
import pytest
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support.pooling import MINILM, RERANKER
from tests.support.servers import Server

QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is known for its museums.",
    "Berlin has 3.5 million inhabitants.",
    "Cod spawn off Lofoten in the winter.",
    "  Tromsø, 北京 and an emoji: 🙂\n",
    "The river runs past the old mill. " * 90,
]


@pytest.fixture(scope="module")
def embeddings():
    with Server("serve", MINILM) as server:
        yield OpenAIEmbeddings(
            base_url=f"{server.url}/v1",
            api_key="unused",
            model=MINILM,
            check_embedding_ctx_length=False,
            model_kwargs={"extra_body": {"truncate_prompt_tokens": -1}},
        )


@pytest.fixture(scope="module")
def rerank():
    with Server("serve", RERANKER) as server:
        body = {"query": QUERY, "truncate_prompt_tokens": -1}
        yield lambda documents: server.post("/v1/rerank", body | {"documents": documents}).json()["results"]


def test_embeddings_match(embeddings):
    error = np.abs(embeddings.embed_documents(DOCUMENTS) - SentenceTransformer(MINILM).encode(DOCUMENTS)).max()
    print(f"within {error:.1e}")
    assert error < 1e-4


def test_scores_match(rerank):
    expected = CrossEncoder(RERANKER).predict([(QUERY, each) for each in DOCUMENTS])
    error = max(abs(each["relevance_score"] - expected[each["index"]]) for each in rerank(DOCUMENTS))
    print(f"within {error:.1e}")
    assert error < 1e-4


def test_langchain_retrieves_and_the_reranker_picks_the_answer(embeddings, rerank):
    retriever = InMemoryVectorStore.from_texts(DOCUMENTS, embeddings).as_retriever(search_kwargs={"k": 2})
    found = [document.page_content for document in retriever.invoke(QUERY)]
    assert sorted(found) == sorted(DOCUMENTS[:2])
    assert rerank(found)[0]["document"]["text"] == DOCUMENTS[1]
