"""The pattern of `--progress-regex`, checked so that compiling it cannot take all memory."""

import math
import re
from re import _parser  # type: ignore[attr-defined]
from typing import Any

# Unlike `re`, it can match without the GIL and give up, so a slow pattern holds up neither output nor pings.
import regex

from heartbeat.core.errors import UsageError
from heartbeat.core.text import quote

PATTERN_LENGTH = 1000
_LARGEST = 50_000

# In verbose mode the engine skips spaces and comments even between the digits of a count, while `re` does not.
_GAP = r"\s|#[^\n]*\n"
_COUNT = re.compile(rf"\{{(?=((?:[0-9]|{_GAP})*))")
_BRACES = re.compile(rf"\{{(?:[0-9,]|{_GAP})*\}}")


def compile_pattern(text: str) -> regex.Pattern[str]:
    if not 0 < len(text) <= PATTERN_LENGTH:
        raise UsageError(f"--progress-regex takes 1 to {PATTERN_LENGTH} characters, such as 'step (\\d+)'")
    try:
        re.compile(text)  # The promise is Python's syntax, whichever engine runs it.
        if _size(text) > _LARGEST:
            raise UsageError(
                f"--progress-regex {quote(text)} has too many repeats, or nests them too deeply;"
                " use * for {n} and +"
            )
        return regex.compile(text)
    except (re.error, regex.error, RecursionError, OverflowError) as error:
        raise UsageError(f"--progress-regex {quote(text)} is not a regular expression: {error}") from None


def _size(text: str) -> int:
    """About how many elements the engine makes of it, since it writes out each repeat that must match.

    The engine's parser is not quite that of `re`, so the plain product of all counts is a second estimate.
    """
    product = math.prod(max(int(re.sub(_GAP, "", count) or 1), 1) for count in _COUNT.findall(text))
    if product > _LARGEST:
        return product
    try:
        tree = _parser.parse(_BRACES.sub(lambda braces: re.sub(_GAP, "", braces[0]), text))
    except re.error:
        tree = _parser.parse(text)
    return _elements(tree)


def _elements(node: Any) -> int:
    if isinstance(node, _parser.SubPattern):
        total = 0
        for operator, argument in node.data:
            if str(operator).endswith("REPEAT"):
                least, most, body = argument
                total += (least + (most > least) or 1) * _elements(body)  # Once more for the optional ones.
            else:
                total += _elements(argument) or 1
        return total
    return sum(map(_elements, node)) if isinstance(node, tuple | list) else 0
