"""Embeddings, scores and reranking, on published models."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from octavo import LLM, PoolingParams
from octavo_api.dialects.retrieval import schemas
from tests.support.pooling import MINILM, RERANKER, reference_vector, save_body
from tests.support.servers import Server
from tests.support.services import run_octavo, wait_until

QUERY = "How many people live in Berlin?"
LONG = "The river runs past the old mill. " * 90
TEXTS = ["Berlin is known for its museums.", "Berlin has 3.5 million inhabitants.", "Tromsø, 北京 🙂", ""]


@pytest.fixture(scope="module")
def embedder():
    with Server("serve", MINILM, "-dp", 2, "--cpu-threads", 1) as server:
        server.wait_for_replicas(2)
        yield server


@pytest.fixture(scope="module")
def reranker():
    with Server("serve", RERANKER, "--task", "score", "-tp", 2) as server:
        yield server


def post(server, path, **body):
    reply = server.post(path, body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def embed(server, texts, **fields):
    reply = schemas.Embeddings(**post(server, "/v1/embeddings", input=texts, **fields))
    return [each.embedding for each in reply.data]


def test_embeddings_match_transformers_and_do_not_depend_on_the_batch(embedder):
    model = transformers.AutoModel.from_pretrained(MINILM)
    prompts = transformers.AutoTokenizer.from_pretrained(MINILM)(
        [*TEXTS, LONG], truncation=True, max_length=256
    ).input_ids
    expected = torch.nn.functional.normalize(torch.stack([reference_vector(model, each, "mean") for each in prompts]))
    found = embed(embedder, [*TEXTS, LONG], truncate_prompt_tokens=-1)
    torch.testing.assert_close(torch.tensor(found), expected, atol=1e-5, rtol=0)
    assert [embed(embedder, each)[0] for each in prompts] == found
    assert embed(embedder, TEXTS, normalize=True, use_activation=True) == found[:-1]

    reply = embedder.client.embeddings.create(model=MINILM, input=TEXTS)  # which asks for base64
    assert [each.embedding for each in reply.data] == found[:-1]
    assert reply.usage.prompt_tokens == sum(map(len, prompts[:-1]))
    shorter = torch.tensor(embed(embedder, TEXTS, dimensions=32))
    torch.testing.assert_close(shorter, torch.nn.functional.normalize(expected[:-1, :32]), atol=1e-5, rtol=0)
    assert embedder.metric("vllm:generation_tokens_total") == 0


def test_a_model_that_embeds_scores_by_the_cosine(embedder):
    query, *documents = torch.tensor(embed(embedder, [QUERY, *TEXTS]))
    reply = schemas.Scores(**post(embedder, "/score", queries=QUERY, documents=TEXTS))
    assert [each.score for each in reply.data] == pytest.approx([float(query @ each) for each in documents], abs=1e-6)


def test_scores_match_transformers_on_two_ranks(reranker):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(RERANKER)
    queries = [QUERY, QUERY, QUERY, LONG, LONG]
    documents = [*TEXTS[:2], LONG, QUERY, LONG + "And on."]
    pairs = tokenizer(queries, documents, truncation=True, max_length=100)
    expected = [
        float(reference_vector(model, ids, None, types))
        for ids, types in zip(pairs.input_ids, pairs.token_type_ids, strict=True)
    ]
    scores = [
        each["score"]
        for each in post(reranker, "/v1/score", text_1=queries, text_2=documents, truncate_prompt_tokens=100)["data"]
    ]
    assert scores == pytest.approx(expected, abs=1e-4)

    reply = post(reranker, "/v1/rerank", query=QUERY, documents=[TEXTS[0], {"text": TEXTS[1]}], top_n=1)
    (best,) = schemas.Ranking(**reply).results
    assert (best.index, best.document.text, best.relevance_score) == (1, TEXTS[1], scores[1])


@pytest.mark.parametrize(
    ("server", "path", "body", "words"),
    [
        ("embedder", "/v1/embeddings", {"input": ["a", LONG]}, "is 256 tokens, and text 1 has 722 tokens"),
        ("embedder", "/v1/embeddings", {"input": "a " * 200_000}, "400000 characters"),
        ("embedder", "/v1/embeddings", {"input": []}, "input"),
        ("embedder", "/v1/embeddings", {"input": [[]]}, "text 0 is empty"),
        ("embedder", "/v1/embeddings", {"input": [99999]}, "input"),
        ("embedder", "/v1/embeddings", {"input": ["a"] * 16385}, "16384"),
        ("embedder", "/v1/embeddings", {"input": "a", "dimensions": 385}, "from 1 to this model's 384"),
        ("embedder", "/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "from 3 to 256"),
        ("embedder", "/v1/embeddings", {"input": "a", "normalize": False}, "normalize: it can only be true"),
        ("reranker", "/v1/score", {"text_1": "a", "text_2": "b", "use_activation": True}, "can only be false"),
        ("embedder", "/v1/completions", {"prompt": "a"}, "embeds text and generates none"),
        ("embedder", "/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "use /v1/embeddings"),
        ("embedder", "/v1/responses", {"input": "a"}, "use /v1/embeddings"),
        ("reranker", "/v1/embeddings", {"input": "a"}, "use /v1/rerank"),
        ("reranker", "/v1/score", {"text_1": ["a", "b"], "text_2": "c"}, "give one, or one for each"),
        ("reranker", "/v1/rerank", {"query": LONG, "documents": ["a"]}, "query: "),
        ("tiny", "/v1/embeddings", {"input": "a"}, "this model generates text"),
        ("tiny", "/v1/rerank", {"query": "a", "documents": ["a"], "rank_fields": ["title"]}, "rank_fields"),
        ("tiny", "/v1/rerank", {"query": "a", "documents": ["a"]}, "this model generates text"),
    ],
)
def test_a_bad_request_names_its_cause(request, server, path, body, words):
    reply = request.getfixturevalue(server).post(path, body)
    assert reply.status_code == 400
    assert words in reply.json()["error"]["message"]


def test_a_batch_survives_a_killed_worker(embedder):
    texts = [f"Sentence number {n} is about a river." for n in range(60)]
    undisturbed = embed(embedder, texts)
    worker = embedder.child("worker", 0)
    worker.suspend()  # so that its share of the batch is still there when it is killed
    with ThreadPoolExecutor() as pool:
        disturbed = pool.submit(embed, embedder, texts)
        try:
            wait_until(lambda: embedder.metric("vllm:num_requests_running", engine="0"))
        finally:
            worker.kill()
        assert disturbed.result() == undisturbed
    assert embedder.metric("octavo_requests_moved_total", reason="crash")


def test_python_and_batch_files_give_the_same_vectors(tmp_path):
    save_body(model := tmp_path / "model", "Qwen3ForCausalLM", num_key_value_heads=1)
    with LLM(model, runner="pooling") as llm:
        vectors = [
            each.outputs.embedding for each in llm.embed(["one", "two"], pooling_params=PoolingParams(dimensions=8))
        ]
        scores = [each.outputs.score for each in llm.score("one", ["two", "one"])]
        with pytest.raises(ValueError, match=r"LLM\.embed"):
            llm.generate("one")
    assert scores[0] < scores[1] == pytest.approx(1)

    bodies = {
        "/v1/embeddings": {"input": ["one", "two"], "dimensions": 8},
        "/v1/score": {"text_1": "one", "text_2": ["two", "one"]},
        "v2/rerank": {"query": "one", "documents": ["one " * 999]},  # only Cohere's route truncates it
        "/v1/rerank": {"query": "one", "documents": ["one " * 999]},
        "/v1/completions": {"prompt": "one"},
    }
    lines = [json.dumps({"custom_id": url, "url": url, "body": body}) for url, body in bodies.items()]
    (tmp_path / "in").write_text("\n".join(lines))
    result = run_octavo("run-batch", model, "--task", "embed", "-i", tmp_path / "in", "-o", tmp_path / "out")
    assert "3 answered and 2 failed" in result.stderr
    records = (tmp_path / "out").read_text().splitlines()
    embedded, scored, ranked, too_long, _ = (json.loads(text)["response"]["body"] for text in records)
    assert (len(ranked["results"]), too_long["error"]["code"]) == (1, "context_length_exceeded")
    assert [each["embedding"] for each in embedded["data"]] == vectors
    assert [each["score"] for each in scored["data"]] == scores


@pytest.mark.parametrize("name", ["reranker", "embedder"])
def test_coheres_route_truncates_long_documents(request, name):
    def score(path, document, query=QUERY, **fields):
        reply = post(request.getfixturevalue(name), path, query=query, documents=[document], **fields)
        return reply["results"][0]["relevance_score"]

    assert score("/v2/rerank", LONG) == score("/v1/rerank", LONG, truncate_prompt_tokens=-1)
    assert score("/v2/rerank", LONG, max_tokens_per_doc=3) == score("/v1/rerank", "The river runs")
    assert score("/v1/rerank", "Berlin", max_tokens_per_query=2) == score("/v1/rerank", "Berlin", query="How many")
