"""The types that tools' JSON schemas allow at each place in their arguments."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from farspan.common.limits import SCHEMA_BRANCHES, SCHEMA_CHAIN, OverLimit

JSON_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_PYTHON_TYPES = (type(None), bool, int, float, str, list | tuple, Mapping)
_COMBINATORS = ("anyOf", "oneOf", "allOf")
_LISTS = (*_COMBINATORS, "enum", "prefixItems")
_TABLES = ("properties", "$defs", "definitions")
_KEYWORDS_OF = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"},
}

_Node = Mapping[str, Any]


class _Document:
    """One tool's `parameters`, checked in time linear in its size."""

    def __init__(self, root: object, is_strict: bool = False) -> None:
        self._root, self.is_strict = root, is_strict
        self.branches: dict[int, list[_Node]] = {}  # by id of a node: those that describe the same value
        self._extents: dict[int, tuple[int, int]] = {}
        self._paths: dict[int, str] = {}
        self.shapes: dict[frozenset[int], Shape] = {}  # by the ids of their schemas, so that recursion finds them
        nodes = []
        pending: list[tuple[object, str]] = [(root, "#")]
        while pending:
            node, path = pending.pop()
            if isinstance(node, bool) or id(node) in self.branches:
                continue
            if not isinstance(node, Mapping):
                raise ValueError(f"{path} must be a schema, not {type(node).__name__}")
            _check_keywords(node, path)
            branches = list(self._branches(node, path))
            self.branches[id(node)] = [branch for branch, _ in branches if isinstance(branch, Mapping)]
            self._paths[id(node)] = path
            nodes.append(node)
            pending += branches
            pending += _children(node, path)
            pending += ((child, _join(path, "patternProperties")) for child in self.patterned(node))
        for node in nodes:
            self._extent(node, ())

    def patterned(self, node: _Node) -> Iterable[object]:
        """The schemas of `patternProperties`, which only a strict tool's calls are held to."""
        table = node.get("patternProperties")
        return table.values() if self.is_strict and isinstance(table, Mapping) else ()

    def _branches(self, node: _Node, path: str) -> Iterator[tuple[object, str]]:
        if node.get("$ref") is not None:
            yield resolve_ref(self._root, node["$ref"], path), node["$ref"]
        for keyword in _COMBINATORS:
            for number, branch in enumerate(node.get(keyword) or ()):
                yield branch, _join(path, keyword, number)

    def _extent(self, node: _Node, trail: tuple[int, ...]) -> tuple[int, int]:
        """How many branches a node expands to, and how deep. Recursion through a property or an item is no cycle."""
        key = id(node)
        if key in trail:
            raise ValueError(f"{self._paths[key]} is defined as itself, by a $ref cycle")
        if key not in self._extents and len(trail) <= SCHEMA_CHAIN.maximum:
            count, depth = 1, 0
            for branch in self.branches[key]:
                branch_count, branch_depth = self._extent(branch, (*trail, key))
                count, depth = count + branch_count, max(depth, branch_depth + 1)
            self._extents[key] = count, depth
        count, depth = self._extents.get(key, (1, 0))
        if len(trail) + depth > SCHEMA_CHAIN.maximum:
            raise OverLimit(SCHEMA_CHAIN, self._paths[key])
        if count > SCHEMA_BRANCHES.maximum:
            raise OverLimit(SCHEMA_BRANCHES, self._paths[key])
        return count, depth


def resolve_ref(root: object, reference: object, path: str = "#") -> object:
    """What a local `$ref` points at. Raises `ValueError`, naming `path` as the place of the `$ref`."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        raise ValueError(f"$ref {reference!r:.200} at {path} must be local, such as '#/$defs/Name'")
    target = root
    for part in unquote(reference).split("/")[1:]:
        part = part.replace("~1", "/").replace("~0", "~")
        if isinstance(target, Mapping) and part in target:
            target = target[part]
        elif isinstance(target, list) and part.isdecimal() and len(part) < 10 and int(part) < len(target):
            target = target[int(part)]
        else:
            raise ValueError(f"$ref {reference!r:.200} at {path} points at nothing")
    return target


def _join(path: str, *parts: object) -> str:
    """A JSON pointer for messages. Only the end of a long one is kept, so that depth costs nothing."""
    path = "/".join((path, *map(str, parts)))
    return path if len(path) <= 200 else "..." + path[-197:]


def _as_list(value: Any) -> Sequence[Any]:
    return () if value is None else value if isinstance(value, list | tuple) else (value,)


def _check_keywords(node: _Node, path: str) -> None:
    for name in _as_list(node.get("type")):
        if name not in JSON_TYPES:
            raise ValueError(f"{path}/type is {name!r:.200}, which is not one of {', '.join(JSON_TYPES)}")
    for keyword, value in node.items():
        if keyword in _LISTS and not isinstance(value, list | tuple | None):
            raise ValueError(f"{path}/{keyword} must be a list")
        if keyword in _TABLES and not isinstance(value, Mapping | None):
            raise ValueError(f"{path}/{keyword} must be an object")


def _children(node: _Node, path: str) -> Iterator[tuple[object, str]]:
    for keyword in _TABLES:
        for key, child in (node.get(keyword) or {}).items():
            yield child, _join(path, keyword, key)
    for keyword in ("items", "prefixItems"):
        for child in _as_list(node.get(keyword)):
            yield child, _join(path, keyword)
    if node.get("additionalProperties") is not None:
        yield node["additionalProperties"], _join(path, "additionalProperties")


def _own_types(node: _Node) -> Iterator[str]:
    yield from _as_list(node.get("type"))
    for member in (*(node.get("enum") or ()), *([node["const"]] if "const" in node else ())):
        yield next(
            (name for name, kind in zip(JSON_TYPES, _PYTHON_TYPES, strict=True) if isinstance(member, kind)), "string"
        )
    if node.get("nullable") is True:
        yield "null"


class Shape:
    """What a value may be: the union of some schemas and their branches. `types` is empty if none is known, unless
    the tool is strict: then they are those that its keywords are about, or else all.

    Shapes below this one are worked out when the output reaches them, once for each set of schemas.
    """

    def __init__(self, document: _Document, schemas: Iterable[object]) -> None:
        self._document = document
        nodes: dict[int, _Node] = {}
        self._schemas = [schema for schema in schemas if isinstance(schema, Mapping)]
        pending = list(self._schemas)
        while pending:
            node = pending.pop()
            if id(node) not in nodes:
                nodes[id(node)] = node
                pending += document.branches[id(node)]
        self._nodes = list(nodes.values())
        self._members: dict[str, Shape] = {}
        self.types = frozenset(name for node in self._nodes for name in _own_types(node))
        if document.is_strict and not self.types:
            implied = (name for name, keywords in _KEYWORDS_OF.items() for it in self._nodes if keywords & it.keys())
            self.types = frozenset(implied) or frozenset(JSON_TYPES)

    @cached_property
    def keys(self) -> frozenset[str]:
        """The declared properties."""
        return frozenset(key for node in self._nodes for key in node.get("properties") or ())

    def member(self, key: str) -> "Shape":
        if key not in self.keys:
            return self._other_members
        if key not in self._members:
            self._members[key] = self._below((node.get("properties") or {}).get(key) for node in self._nodes)
        return self._members[key]

    @cached_property
    def items(self) -> "Shape":
        return self._below(
            item for node in self._nodes for keyword in ("items", "prefixItems") for item in _as_list(node.get(keyword))
        )

    def __or__(self, other: "Shape") -> "Shape":
        return self._below([*self._schemas, *other._schemas])

    @cached_property
    def _other_members(self) -> "Shape":
        patterned = self._document.patterned
        return self._below(it for node in self._nodes for it in (node.get("additionalProperties"), *patterned(node)))

    def _below(self, schemas: Iterable[object]) -> "Shape":
        by_id = {id(schema): schema for schema in schemas if isinstance(schema, Mapping)}
        shapes, ids = self._document.shapes, frozenset(by_id)
        if ids not in shapes:
            shapes[ids] = Shape(self._document, by_id.values())
        return shapes[ids]


def check_schema(schema: object) -> None:
    """Raises `ValueError`, naming the place, for a malformed or oversized schema."""
    _Document(schema)


class Toolbox:
    """A request's OpenAI function tools. A bad one raises `ValueError`, which names the tool and the place."""

    def __init__(self, tools: Sequence[Mapping[str, Any]] | None) -> None:
        if not isinstance(tools, list | tuple | None):
            raise ValueError(f"tools must be a list, not {type(tools).__name__}")
        self._unknown = Shape(_Document(True), ())
        self._shapes: dict[str, Shape] = {}
        for number, tool in enumerate(tools or ()):
            function = tool.get("function", tool) if isinstance(tool, Mapping) else None
            name = function.get("name") if isinstance(function, Mapping) else None
            if function is None or not isinstance(name, str) or not name:
                raise ValueError(f"tools[{number}] must be a function tool with a name")
            parameters = function.get("parameters")
            try:
                document = _Document(True if parameters is None else parameters, function.get("strict") is True)
                self._shapes[name] = Shape(document, [parameters])
            except OverLimit as error:
                raise OverLimit(error.limit, error.place, f"tool {name!r:.200} has a bad schema: it ") from None
            except ValueError as error:
                raise ValueError(f"tool {name!r:.200} has a bad schema: {error}") from None

    def shape(self, name: str) -> Shape:
        """The shape of a tool's arguments. Nothing is known of an undeclared tool's."""
        return self._shapes.get(name, self._unknown)

    def longest_name_starting(self, text: str) -> str:
        """The longest declared name that `text` starts with, or ""."""
        return next((text[:size] for size in self._name_sizes if text[:size] in self._shapes), "")

    @cached_property
    def _name_sizes(self) -> list[int]:
        return sorted(set(map(len, self._shapes)), reverse=True)
