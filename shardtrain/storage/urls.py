"""URLs and their credentials, which are taken out on first sight, so that nothing can show or store them."""

import json
import os
import re
from itertools import takewhile
from operator import eq
from urllib.parse import unquote

from shardtrain.errors import UserError
from shardtrain.redaction import remember

WEB = ("http", "https")
_CREDENTIALS = "SHARDTRAIN_URL_CREDENTIALS"  # by URL. In the environment, they reach ranks and workers
_SCHEME = re.compile(r"([a-z][a-z0-9+]+)://?", re.IGNORECASE)  # a URL that has been a `Path` has one slash
_PASSWORD = re.compile(r"[^/:@]*:(?!\d+/)([^/]*|[^@]*)@")  # AWS's may hold slashes
_TOKEN = re.compile(r"([^/@]+)@")
_QUERY = re.compile(r"\?[\w.-]+=.*")  # a question mark alone is a glob's


def is_url(text: str) -> bool:
    return _SCHEME.match(text) is not None and not re.match("hf:/(?!/)", text)  # a dataset in a local folder


def split_url(url: str) -> tuple[str, str, str]:
    """The scheme, the host or bucket, and the path there. `credentials_for` has what is left out."""
    match = _SCHEME.match(url)
    assert match is not None
    scheme, rest, login, query = match[1].lower(), url[match.end() :], "", ""
    if found := _PASSWORD.match(rest) or (scheme in WEB and _TOKEN.match(rest)):
        login, rest = found[0], rest[found.end() :]
        remember(found[1])  # the password, or the token
    if found := _QUERY.search(rest):
        query, rest = found[0], rest[: found.start()]
        remember(query[1:])
        if scheme not in WEB:
            raise UserError(
                f"{scheme}://{rest}: only an http(s) URL can have a query. "
                "Give the store's credentials in its environment variables, or in fsspec's configuration."
            )
    host, _, path = rest.partition("/")
    if login or query:
        os.environ[_CREDENTIALS] = json.dumps(_known() | {f"{scheme}://{host}/{path}": [login, query]})
    return scheme, host, path


def credentials_for(origin: str, path: str) -> tuple[str, str]:
    """The `user:password@` of the nearest URL on that host, and the query of this very one."""
    url = f"{origin}/{path}"
    known = {other: found for other, found in _known().items() if other.startswith(f"{origin}/")}
    nearest = max(known, key=lambda other: sum(takewhile(bool, map(eq, other, url))), default=None)
    return (known[nearest][0] if nearest else ""), known.get(url, ("", ""))[1]


def as_keys(login: str) -> dict[str, str]:
    """s3fs takes them as options, where other file systems read the URL."""
    key, _, secret = login.removesuffix("@").partition(":")
    return {"key": unquote(key), "secret": unquote(secret)}


def without_queries(message: str) -> str:
    return re.sub(r"(?<=\S)\?[\w.-]+=[^\s'\"]*", "", message)


def _known() -> dict[str, list[str]]:
    return json.loads(os.environ.get(_CREDENTIALS, "{}"))
