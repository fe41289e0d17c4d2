"""Where transformers' tokenizer for some files is not the one that their model was trained with."""

from typing import Any

from tokenizers.processors import TemplateProcessing

from octavo_runtime.model_files import ModelFiles

_MISTRAL_TYPES = ("mistral", "mistral3", "ministral", "ministral3", "mixtral")
_NEED_BOS = ("gemma4", "gemma4_text")  # whose tuned models leave it to their chat template


def loading_options(files: ModelFiles) -> dict[str, Any]:
    """Several of Mistral's tokenizer.json files split words by Llama's pattern, and tekken.json names no ends."""
    if _has_only_tekken(files):
        return {"fix_mistral_regex": False, "bos_token": "<s>", "eos_token": "</s>"}
    if (files.config() or {}).get("model_type") not in _MISTRAL_TYPES:
        return {}
    # The library's repair would replace any other first step too, such as SentencePiece's.
    steps = ((files.read_json("tokenizer.json") or {}).get("pre_tokenizer") or {}).get("pretokenizers") or [{}]
    # Either value also keeps it from choosing mistral-common's tokenizer, which has no Rust core.
    return {"fix_mistral_regex": steps[0].get("type") == "Split"}


def restore_special_tokens(tokenizer: Any, files: ModelFiles, model: ModelFiles) -> bool:
    """Have it add those that it leaves out, and say whether a BOS was one of them.

    transformers ignores `add_bos_token` and `add_eos_token` if there is a tokenizer.json.
    """
    stated = files.read_json("tokenizer_config.json") or {}
    generates = model.pooling is None
    needs_bos = generates and (model.config() or {}).get("model_type") in _NEED_BOS
    wants_bos = needs_bos or stated.get("add_bos_token", _has_only_tekken(files)) is True
    wants_eos = stated.get("add_eos_token") is True and not generates  # an EOS would end a prompt before its answer

    core = tokenizer.backend_tokenizer
    core.no_padding()
    single = core.encode("a")
    has_opening = single.sequence_ids[:1] == [None]
    has_ending = single.sequence_ids[-1:] == [None]
    bos = tokenizer.bos_token_id if wants_bos and not has_opening else None
    eos = tokenizer.eos_token_id if wants_eos and not has_ending else None
    if bos is not None or eos is not None:
        core.post_processor = _with_ends(core, bos=bos, eos=eos)
    return bos is not None


def _has_only_tekken(files: ModelFiles) -> bool:
    return (files.folder / "tekken.json").exists() and not (files.folder / "tokenizer.json").exists()


def _with_ends(core: Any, bos: int | None, eos: int | None) -> TemplateProcessing:
    """The core's own special tokens, with these around each text. A template names a token by its id here."""
    tokens = {token for token in (bos, eos) if token is not None}

    def template(*texts: str) -> list[str]:
        sample = core.encode(*texts)
        pieces = []
        for text, token, token_type in zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True):
            if text is None:
                tokens.add(token)
                pieces.append(f"{token}:{token_type}")
            elif f"${'AB'[text]}:{token_type}" not in pieces:
                pieces += [f"{name}:{token_type}" for name in (bos, f"${'AB'[text]}", eos) if name is not None]
        return pieces

    single = template("a")
    pair = template("a", "a")
    special = [{"id": str(token), "ids": [token], "tokens": [core.id_to_token(token)]} for token in sorted(tokens)]
    return TemplateProcessing(single=single, pair=pair, special_tokens=special)
