"""Rebuilds a model's tokenizer from the vocabulary in its GGUF file."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from relight.config.model.gguf import Gguf
from relight.errors import StartupError

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5
_SPACE = "\u2581"
_REMEDY = "Name the original model with --tokenizer."

# A file only names how its text is split before merging. The patterns are those of each model's tokenizer.json.
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_words(digits: str) -> str:
    return rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_WHITESPACE}"


def _by_case(ending: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_WHITESPACE}"


_LLAMA3 = ("llama-bpe", "llama3", "llama-v3")
_SPLITS = {
    "gpt-2": [_GPT2],
    **{name: [r"\p{N}", _GPT2] for name in ("smollm", "refact", "starcoder")},
    **{name: [_by_words(r"\p{N}{1,3}")] for name in (*_LLAMA3, "dbrx", "smaug-bpe")},
    **{name: [_by_words(r"\p{N}")] for name in ("qwen2", "deepseek-r1-qwen")},
    "tekken": [_by_case("", r"\p{N}")],
    "gpt-4o": [_by_case(f"{_CONTRACTIONS}?", r"\p{N}{1,3}")],
}
_WHOLE_WORDS_FIRST = (*_LLAMA3, "tekken")  # and these also start a text with BOS, unless the file says otherwise


def tokenizer_from_gguf(file: Gguf) -> tuple[Tokenizer, dict[str, Any]]:
    """Also returns what tokenizer_config.json would hold."""
    prefix = "tokenizer.ggml."
    given = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    kind, split = given.get("model"), given.get("pre")
    if kind not in ("gpt2", "llama") or (kind == "gpt2" and split not in _SPLITS):
        what = f"the pre-tokenizer {split!r}" if kind == "gpt2" else f"the tokenizer {kind!r}"
        raise StartupError(f"{file.path} has {what}, which relight can't rebuild. {_REMEDY}")
    try:
        tokenizer, settings = _build(given, strips_after_tags=file.architecture == "phi3" and kind == "llama")
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"The tokenizer in {file.path} is damaged ({error!r:.200}). {_REMEDY}") from None
    templates = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    settings["chat_template"] = [{"name": name, "template": file.metadata.get(key)} for name, key in templates.items()]
    return tokenizer, settings


def _build(given: dict[str, Any], *, strips_after_tags: bool) -> tuple[Tokenizer, dict[str, Any]]:
    tokens = given["tokens"]
    kinds = given.get("token_type") or [_NORMAL] * len(tokens)
    ids = {
        name: given.get(f"{key}_token_id")
        for name, key in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding"))
    }
    named = {f"{name}_token": tokens[index] for name, index in ids.items() if index is not None and index < len(tokens)}
    is_pieces = given["model"] == "llama"
    # Unused tokens only pad the vocabulary to the size of the embeddings, and stand for no text.
    vocabulary = {token: index for index, token in enumerate(tokens) if kinds[index] != _UNUSED}
    tokenizer = _sentencepiece(given, vocabulary, kinds) if is_pieces else _byte_level(given, vocabulary)
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=kind != _USER_DEFINED,
                normalized=False,
                rstrip=strips_after_tags and token not in ("<s>", "<unk>", "<|endoftext|>"),
            )
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    if "bos_token" in named and given.get("add_bos_token", is_pieces or given.get("pre") in _WHOLE_WORDS_FIRST):
        start = {"id": "bos", "ids": [ids["bos"]], "tokens": [named["bos_token"]]}
        tokenizer.post_processor = processors.TemplateProcessing(single="bos $A", special_tokens=[start])
    return tokenizer, named


def _byte_level(given: dict[str, Any], vocabulary: dict[str, int]) -> Tokenizer:
    merges = [tuple(merge.split(" ")) for merge in given["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=given["pre"] in _WHOLE_WORDS_FIRST))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[given["pre"]]]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    if "qwen" in given["pre"]:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(given: dict[str, Any], vocabulary: dict[str, int], kinds: list[int]) -> Tokenizer:
    """It keeps merging the two neighbours that make the piece with the best score, so its scores rank the merges."""
    tokens, scores = given["tokens"], given["scores"]
    best_first = sorted(
        (index for index, kind in enumerate(kinds) if kind == _NORMAL), key=lambda index: -scores[index]
    )
    merges = [
        (token[:cut], token[cut:])
        for token in map(tokens.__getitem__, best_first)
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    unknown = next((token for token, kind in zip(tokens, kinds, strict=True) if kind == _UNKNOWN), None)
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, byte_fallback=True, fuse_unk=True, **({"unk_token": unknown} if unknown else {}))
    )
    prefixed = given.get("add_space_prefix", True)
    tokenizer.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * prefixed, normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * prefixed])
    return tokenizer
