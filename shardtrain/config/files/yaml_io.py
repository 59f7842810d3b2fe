"""YAML as people type it, within limits, with the line of every key."""

import re
from pathlib import Path
from typing import Any

import yaml

from shardtrain.config.files.document import MAX_DEPTH, MAX_VALUES, Document, dotted, read_bytes, refusal
from shardtrain.config.problems import InvalidConfig, Origin, shown

_INT, _FLOAT, _MERGE, _NULL = (f"tag:yaml.org,2002:{name}" for name in ("int", "float", "merge", "null"))
_DIGITS = r"[0-9][0-9_]*"
_INT_PATTERN = re.compile(rf"[-+]?({_DIGITS}|0x[0-9a-fA-F]+)$")
_FLOAT_PATTERN = re.compile(
    rf"[-+]?(({_DIGITS}\.?[0-9_]*|\.{_DIGITS})([eE][-+]?[0-9]+)?|\.(inf|Inf|INF|nan|NaN|NAN))$"
)
_PASTED = re.compile(r"^```|^\s*\xa0|^[^#]*:\xa0")


class _Loader(yaml.SafeLoader):
    """PyYAML follows YAML 1.1, where 1e-4 is text, 010 is 8, 1:30 is 90 and 2025-01-31 is a date."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":bool", ":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    depth = 0
    nodes = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self.depth += 1
        self.nodes += 1
        _check_limits(self.depth, self.nodes // 2, self.peek_event().start_mark)  # a key is a node too
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_decimal(self, node: yaml.ScalarNode) -> int:
        number = int(node.value.replace("_", ""), 16 if "x" in node.value else 10)
        if number.bit_length() > 64:
            raise ValueError
        return number


class _Dumper(yaml.SafeDumper):
    """Quotes text that `_Loader` would take for a number, and keeps lists of numbers on one line."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_items(self, items: Any) -> yaml.Node:
        numbers = all(isinstance(item, int | float) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=numbers)


for _class in (_Loader, _Dumper):
    _class.add_implicit_resolver(_INT, _INT_PATTERN, list("-+0123456789"))
    _class.add_implicit_resolver(_FLOAT, _FLOAT_PATTERN, list("-+0123456789."))
_Loader.add_constructor(_INT, _Loader.construct_decimal)
_Dumper.add_representer(list, _Dumper.represent_items)
_Dumper.add_representer(tuple, _Dumper.represent_items)


def read_yaml(path: Path) -> Document:
    """The mapping in a file."""
    value, origins = parse_yaml(read_bytes(path), path)
    if not isinstance(value, dict):
        found = "The file is empty" if value is None else f"The file holds {shown(value)}"
        raise refusal(Origin(path), f"{found}; expected `key: value` lines.")
    return Document(value, origins)


def parse_yaml(source: bytes | str, file: Path | None, key: str = "") -> tuple[Any, dict[str, Origin]]:
    """The value that `source` gives `key`, and the origin of each key in it."""
    try:
        expansion = _Expansion(_Loader(source), file)
        root = expansion.loader.get_single_node()
        return root and expansion.value(root, key, depth=1), {key: Origin(file)} | expansion.origins
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, file, key) from None
    except yaml.reader.ReaderError as error:
        message = f"Not text: {error.reason} at position {error.position}. Save it as UTF-8."
        raise refusal(Origin(file), message, key) from None
    except (OverflowError, ValueError):  # PyYAML lets these out of a \U escape past the end of Unicode
        raise refusal(
            Origin(file), "A backslash in double quotes starts an escape. Use single quotes.", key
        ) from None


def dump_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


class _Expansion:
    """Turns nodes into plain values. Each alias becomes a copy, so that an override changes one place."""

    def __init__(self, loader: _Loader, file: Path | None) -> None:
        self.loader = loader
        self.file = file
        self.origins: dict[str, Origin] = {}
        self.count = 0

    def value(self, node: yaml.Node, key: str, depth: int) -> Any:
        self.count += 1
        _check_limits(depth, self.count, node.start_mark)
        if node.tag not in self.loader.yaml_constructors or node.tag.endswith(("binary", "timestamp", "set")):
            raise _error(
                f"The tag {node.tag} is not supported; quote text that starts with !", node.start_mark
            )
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, key, depth)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.origins[dotted(key, index)] = self.origin(item)
            return [self.value(item, dotted(key, index), depth + 1) for index, item in enumerate(node.value)]
        try:
            return self.loader.construct_object(node, deep=True)
        except (ValueError, LookupError):
            raise _error(f"{shown(node.value)} is out of range for its type", node.start_mark) from None

    def mapping(self, node: yaml.MappingNode, key: str, depth: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for merged in (value for name, value in node.value if name.tag == _MERGE):
            # Of several merged mappings the first wins, and the mapping's own keys win over them all.
            for source in reversed(merged.value) if isinstance(merged, yaml.SequenceNode) else [merged]:
                if not isinstance(source, yaml.MappingNode):
                    raise _error("<< takes a mapping, or a list of them", source.start_mark)
                values |= self.value(source, key, depth + 1)
        lines: dict[str, int] = {}
        for name, value in (pair for pair in node.value if pair[0].tag != _MERGE):
            if not isinstance(name, yaml.ScalarNode):
                raise _error("A key must be plain text", name.start_mark)
            child = dotted(key, name.value)
            if name.value in lines:
                message = f"is also given on line {lines[name.value]}. Keep one of the two."
                raise refusal(self.origin(name), message, child)
            lines[name.value] = name.start_mark.line + 1
            # A heading whose keys are all commented out must not erase the section that it extends.
            if key or value.tag != _NULL or value.value:
                self.origins[child] = self.origin(name)
                values[name.value] = self.value(value, child, depth + 1)
        return values

    def origin(self, node: yaml.Node) -> Origin:
        return Origin(self.file, node.start_mark.line + 1 if self.file else None)


def _check_limits(depth: int, values: int, mark: Any) -> None:
    if depth > MAX_DEPTH:
        raise _error(f"Nested deeper than the limit of {MAX_DEPTH} levels", mark)
    if values > MAX_VALUES:
        raise _error(f"More than the limit of {MAX_VALUES:,} values, counting what aliases repeat", mark)


def _error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _syntax_error(error: yaml.MarkedYAMLError, file: Path | None, key: str) -> InvalidConfig:
    message = f"{error.problem}."
    mark = error.problem_mark
    line = mark.line + 1 if mark else None
    lines = (mark.buffer or "").split("\n")[:line] if mark else []
    if r"'\t'" in message:
        message = "YAML does not allow a tab here. Use spaces."
    elif pasted := [number for number, text in enumerate(lines, 1) if _PASTED.search(text)]:
        line = pasted[-1]
        message = "A no-break space or a ``` fence came along with pasted text. Retype or remove it."
    elif error.context_mark:
        message = f"Not valid YAML: {error.problem} ({error.context}, line {error.context_mark.line + 1})."
    elif type(error) is not yaml.MarkedYAMLError:
        message = f"Not valid YAML: {message}"
    return refusal(Origin(file, line), message, key)
