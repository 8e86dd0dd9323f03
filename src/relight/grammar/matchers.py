"""Compiles grammars into matchers, which say what tokens may come next."""

from types import SimpleNamespace
from typing import cast

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from relight.errors import ConstraintError
from relight.messages import Vocabulary

_LIMITS = LLParserLimits(verbose_errors=False)
_ERROR_CHARACTERS = 400


class _Tokens(SimpleNamespace):
    def __call__(self, text: object) -> list[int]:
        """llguidance tokenizes only the text that a grammar forces, and ours leave that to the model."""
        return []


class Compiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        # llguidance keeps the byte 0xFF for itself. It is in no UTF-8 text.
        textless = {index for index, raw in enumerate(vocabulary.tokens) if not raw or 0xFF in raw}
        tokens = _Tokens(
            tokens=[b"<%d>" % index if index in textless else raw for index, raw in enumerate(vocabulary.tokens)],
            special_token_ids=sorted(textless),
            eos_token_id=vocabulary.eos_ids[0],
            bos_token_id=None,
            is_tokenizer_wrapper=True,
        )
        # Two calls, because each holds the GIL and a step can run between them.
        plain = LLTokenizer(cast(TokenizerWrapper, tokens), eos_token=vocabulary.eos_ids, slices=[])
        self._tokenizer = plain.with_slices(LLTokenizer.general_slices())

    def compile(self, grammar: str) -> LLMatcher:
        """Releases the GIL. The first mask is computed too, since it does much of the work."""
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        next_tokens(matcher)
        return matcher


def next_tokens(matcher: LLMatcher) -> bytes:
    """One bit for each token id, the lowest bit first."""
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        reason = matcher.get_error().partition("<non-verbose")[0]
        raise ConstraintError(" ".join(reason.split())[:_ERROR_CHARACTERS])
    return mask
