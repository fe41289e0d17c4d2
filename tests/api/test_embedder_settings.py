"""sentence-transformers' settings are applied as that library does, or refused by name."""

import asyncio
import json
from array import array

import pytest

from octavo_api.generation.pooling import PoolingCall, PoolingFields
from octavo_api.generation.processor import Processor
from octavo_api.requests.prepared import Limits
from octavo_api.settings import TextSettings
from octavo_runtime.errors import StartupError
from tests.support.pooling import save_modules
from tests.support.shapes.basic import VOCAB_SIZE
from tests.support.tiny_models import sentencepiece_tokenizer

LIMITS = Limits(max_model_len=64, vocab_size=VOCAB_SIZE, max_requests=9, schedules_by_priority=False, vector_size=3)
PROMPTED = {"prompts": {"query": "find: ", "document": "text: "}, "default_prompt_name": "query"}
TEXT = {"method": "forward", "method_output_name": "last_hidden_state"}


def processor_of(folder, settings, transformer=None, architecture="BertModel", **pooling):
    sentencepiece_tokenizer().save_pretrained(folder)
    if architecture == "BertModel":
        save_modules(folder, {"pooling_mode": "mean"} | pooling, "Normalize")
    files = {
        "config": {"model_type": "bert", "architectures": [architecture]},
        "config_sentence_transformers": settings,
        "sentence_bert_config": transformer or {},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return Processor(TextSettings(model=str(folder)))


def call_of(processor):
    return PoolingCall(processor, LIMITS, PoolingFields())


def test_the_default_prompt_goes_before_each_text_but_not_token_ids(tmp_path):
    processor = processor_of(tmp_path, PROMPTED, {"modality_config": {"text": TEXT}, "max_seq_length": 9})
    call = call_of(processor)
    asyncio.run(call.add_texts(["a day", [5, 6]], "input"))
    assert [each.prompt_tokens for each in call.requests] == [processor.tokenizer.encode("find: a day", True), [5, 6]]


def test_a_rerankers_prompt_goes_before_its_query(tmp_path):
    settings = PROMPTED | {"model_type": "CrossEncoder"}
    processor = processor_of(tmp_path, settings, architecture="BertForSequenceClassification")
    call = call_of(processor)
    asyncio.run(call.add_pairs(["a"], ["b"], ("query", "documents")))
    assert call.requests[0].prompt_tokens == processor.tokenizer.transformers.encode("find: a", "b")


@pytest.mark.parametrize(("name", "score"), [(None, 0.6), ("dot", 18), ("euclidean", -5), ("manhattan", -7)])
def test_vectors_are_cut_and_compared_as_the_files_say(tmp_path, name, score):
    call = call_of(processor_of(tmp_path, {"truncate_dim": 2, "similarity_fn_name": name}))
    vectors = [array("f", values).tobytes() for values in ([3, 4, 9], [6, 0, 1])]
    assert call.embedding(vectors[0], dimensions=None).tolist() == [3, 4]
    assert call.embedding(vectors[0], dimensions=3).tolist() == [3, 4, 9]
    assert asyncio.run(call.scores(vectors, num_documents=1)) == [pytest.approx(score)]


@pytest.mark.parametrize(
    ("settings", "transformer", "cause"),
    [
        ({"similarity_fn_name": "maxsim"}, {}, "similarity_fn_name is 'maxsim'"),
        ({"model_type": "ColBERT"}, {}, "model_type is 'ColBERT'"),
        ({"truncate_dim": 0}, {}, "truncate_dim is 0"),
        ({"default_prompt_name": "absent"}, {}, "default_prompt_name is 'absent'"),
        (PROMPTED, {}, "include_prompt is false"),
        ({}, {"modality_config": {"text": TEXT, "message": TEXT}}, "the modality message"),
        ({}, {"modality_config": {"text": TEXT | {"method_output_name": "pooler_output"}}}, "pooler_output"),
        ({}, {"transformer_task": "fill-mask"}, "fill-mask"),
        ({}, {"processing_kwargs": {"text": {"max_length": 9}}}, "processing_kwargs"),
        ({}, {"config_args": {"is_causal": False}}, "config_args.is_causal"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(tmp_path, settings, transformer, cause):
    with pytest.raises(StartupError, match=cause):
        processor_of(tmp_path, settings, transformer, include_prompt=False)
