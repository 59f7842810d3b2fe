"""Recognising secrets, so that they are never stored, shown or sent.

A secret is a value under a name such as `api_key`, a password inside a URL or a connection string, or what a
recipe takes from `${secret:NAME}`. The user's code gets it; everything else gets a placeholder.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

MASK = "***"
PLACEHOLDER = re.compile(r"\$\{secret:(\w+)\}")

_ALWAYS = re.compile(
    r"(^|_)(pass(word|wd|phrase)|pwd|secrets?|credentials?|auth|authorization|cookie|webhook(_url)?|"
    r"(api|access|account|private|secret|subscription)_?key(s|_id)?|"
    r"(access|api|auth|bearer|bot|gh|github|hf|hub|refresh|sas|security|session)_?token)$"
)
# These also name harmless things, such as `pad_token` and `sort_key`, so the value has to look the part.
_SOMETIMES = re.compile(r"(^|_)(key|token|sig|signature|pass)$")
_RANDOM = re.compile(r"(?=[A-Za-z0-9]{16})[A-Za-z]*+\d++[A-Za-z]")
_ONE_WORD = re.compile(r"\w[\w.+/=~:-]{3,}")
_INSIDE_TEXT = re.compile(
    r"://[^\s/:@]{0,256}+:(?P<password>[^\s/]{1,1024}|(?!\d+/)[^\s@]{1,256})@"
    r"|https?://(?P<login>[\w.~-]{16,256})@"
    r"|\bBearer (?P<bearer>[\w.+/=~-]{8,})"
    r"|\b(?P<issued>(hf_|gh[pousr]_|github_pat_|sk-|xox[bp]-)(?=[\w-]{0,40}[A-Za-z0-9]{24})[\w-]+)"
    r"|(?<![\w-])(?P<name>[\w-]{1,64}+)=(?=(?P<value>'[^']*+'|\"[^\"]*+\"|[^\s&;'\"]++))"
)
_SHORTEST = 3  # of the secrets that are looked for in messages

_known: set[str] = set()  # those of the recipes that this process has loaded
_as_written: dict[str, str] = {}  # values that came from the environment, with their placeholders


def is_secret(name: str, value: Any) -> bool:
    """By the words in its name, in any of `api_key`, `apiKey` and `X-API-Key`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        return False
    if _ALWAYS.search(name):
        return True
    if not isinstance(value, str) or not _SOMETIMES.search(name):
        return False
    return bool(_RANDOM.search(value[:512]) or (name in ("token", "pass") and _ONE_WORD.fullmatch(value)))


def remember(secret: str) -> None:
    """From now on, `redact` finds it in any text."""
    _known.update(each for each in (secret, unquote(secret)) if len(each) >= _SHORTEST)


def remember_as_written(value: str, written: str) -> None:
    _as_written[value] = written


def redact(text: str) -> str:
    """A message without the secrets that are known, or that show by their form."""
    for secret in sorted(_known, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", MASK, text)
    return _replace_inside(text, lambda _name, _secret: MASK)


def with_placeholders(values: Any, found: dict[str, str] | None = None) -> Any:
    """A copy of a recipe's values with `${secret:NAME}` for each secret. `found` gets them, by NAME."""
    secrets = {} if found is None else found

    def placeholder(name: str, secret: str) -> str:
        stem = re.sub(r"\W", "_", f"SHARDTRAIN_{name}", flags=re.ASCII).upper()
        names = (stem + (f"_{number + 1}" if number else "") for number in range(len(secrets) + 1))
        free = next(each for each in names if secrets.get(each, secret) == secret)
        secrets[free] = secret
        return f"${{secret:{free}}}"

    def hidden(value: Any, name: str, is_free_form: bool) -> Any:
        if isinstance(value, dict):
            # All that `credentials` or `auth` holds is secret.
            inherits = is_free_form and is_secret(name, "any")
            return {
                key: hidden(inner, name if inherits else str(key), is_free_form or _is_free_form(str(key)))
                for key, inner in value.items()
            }
        if isinstance(value, list | tuple):
            return [hidden(item, name, is_free_form) for item in value]
        if not is_free_form:  # only a URL can hold one
            is_url = isinstance(value, str) and re.match(r"[\w+]+://", value)
            return _replace_inside(value, placeholder) if is_url else value
        value = _as_written.get(value, value) if isinstance(value, str) else value
        if is_secret(name, value) and not _refers_to_environment(str(value)):
            return placeholder(name, str(value))
        return _replace_inside(value, placeholder) if isinstance(value, str) else value

    return hidden(values, "", False)


def without_secrets(values: Any) -> Any:
    """A copy that is equal whatever the secrets are, and wherever they come from."""

    def masked(value: Any) -> Any:
        if isinstance(value, dict):
            kept = {key: masked(inner) for key, inner in value.items()}
            return {key: inner for key, inner in kept.items() if inner != MASK}
        if isinstance(value, list):
            return [*map(masked, value)]
        return PLACEHOLDER.sub(MASK, value) if isinstance(value, str) else value

    return masked(with_placeholders(values))


def _is_free_form(key: str) -> bool:
    """Whether this key, which may be dotted, holds what the user's code is called with."""
    return not {"args", "optimizer"}.isdisjoint(key.split("."))


def _refers_to_environment(text: str) -> bool:
    return bool(re.search(r"\$\{(secret|env):\w+\}", text))


def _replace_inside(text: str, replacement: Callable[[str, str], str]) -> str:
    pieces, end = [], 0
    for name, start, stop in _spans(text):
        if start >= end and not _refers_to_environment(text[start:stop]):
            pieces += [text[end:start], replacement(name, text[start:stop])]
            end = stop
    return "".join(pieces) + text[end:]


def _spans(text: str) -> Iterator[tuple[str, int, int]]:
    for match in _INSIDE_TEXT.finditer(text):
        if match["name"] is None:
            group = next(each for each in ("password", "login", "bearer", "issued") if match[each])
            yield "password" if group == "password" else "token", *match.span(group)
        elif is_secret(match["name"], match["value"].strip("'\"")):
            yield match["name"], *match.span("value")
