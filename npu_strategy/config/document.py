"""YAML as people save it, read into plain data with the line of every key.

Only the parser's events are used. So no tag constructs an object, the limits apply before
anything is built, and scalars stay text: YAML's own guesses (``no`` is false, ``010`` is 8) are
never made.
"""

import codecs
import re
from dataclasses import dataclass, field
from typing import NoReturn

import yaml

from npu_strategy.config.values import Unquoted, show, squash
from npu_strategy.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 10_000

Keys = tuple[str, ...]

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NULLS = ("", "~", "null")
_UNDECODED = "\ufffd"
# What web pages and word processors put in place of spaces, and what they put nowhere visible.
_PASTED = dict.fromkeys(map(ord, "\u00a0\u2007\u202f\u3000"), " ") | dict.fromkeys(
    map(ord, "\ufeff\u200b\x1a"), ""
)
_CURLY_QUOTED = re.compile("[\u201c\u2018](.*)[\u201d\u2019]")
_HARMLESS_TAGS = {None, "!"} | {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq")
}


def decode(raw: bytes) -> str:
    """Bytes of a legacy code page are marked, not guessed at: they may stand in comments only."""
    encoding = next((name for bom, name in _BOMS if raw.startswith(bom)), None)
    if encoding is None and b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    return raw.decode(encoding or "utf-8", errors="replace")


def parse(text: str, name: str) -> tuple[object, dict[Keys, int]]:
    """The data in ``text``, and the line of each path of squashed keys and list positions."""
    reader = _Reader(re.sub(r"\r\n?", "\n", text).translate(_PASTED), name)
    return reader.read(), reader.lines


def parse_value(text: str, name: str) -> object:
    """One value from a command line, where only brackets and braces mean anything."""
    text = text.strip()
    if text.startswith(("[", "{")):
        return parse(text, name)[0]
    return None if text.lower() in _NULLS else Unquoted(text)


@dataclass
class _Anchor:
    value: object
    values: int
    characters: int
    depth: int


@dataclass
class _Reader:
    text: str
    name: str
    lines: dict[Keys, int] = field(default_factory=dict)
    _anchors: dict[str, _Anchor] = field(default_factory=dict)
    _values: int = 0
    _characters: int = 0
    _deepest: int = 0

    def read(self) -> object:
        self._events = yaml.parse(self._without_tabs(), Loader=yaml.BaseLoader)
        data = None
        try:
            for event in self._events:
                if isinstance(event, yaml.NodeEvent):
                    document = self._node(event, ())
                    if data is not None and document is not None:
                        self._fail(_line(event), "a second document starts here; keep one")
                    data = data if document is None else document
        except yaml.MarkedYAMLError as error:
            self._fail_to_parse(error)
        except yaml.reader.ReaderError as error:
            line = self.text.count("\n", 0, error.position) + 1
            self._fail(line, f"holds the control character {error.character:#04x}; is it text?")
        except (ValueError, OverflowError) as error:
            if isinstance(error, ConfigError):
                raise
            raise ConfigError(f"{self.name}: a \\U escape or a directive is out of range") from None
        return data

    def _without_tabs(self) -> str:
        """PyYAML takes no tab at all outside quotes; only one in an indent is ambiguous."""
        lines = [] if self.text.lstrip().startswith("{") else self.text.split("\n")
        for number, line in enumerate(lines, start=1):
            content = line.lstrip(" \t")
            if content[:1] not in ("", "#") and "\t" in line[: len(line) - len(content)]:
                self._fail(number, "is indented with a tab; YAML allows only spaces")
        return self.text.replace("\t", " ")

    def _node(self, event: yaml.Event, keys: Keys) -> object:
        assert isinstance(event, yaml.NodeEvent)
        if isinstance(event, yaml.AliasEvent):
            anchor = self._anchors.get(str(event.anchor))
            if anchor is None:
                self._fail(_line(event), f"*{event.anchor} refers to no finished &{event.anchor}")
            self._count(event, anchor.values, anchor.characters, len(keys) + anchor.depth)
            return anchor.value
        if (tag := getattr(event, "tag", None)) not in _HARMLESS_TAGS:
            self._fail(_line(event), f"the tag {show(tag)} is not allowed; write plain values")

        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = 0
        self._count(event, 1, len(getattr(event, "value", "")), len(keys))
        value: object
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event)
            if len(keys) <= 1 and isinstance(value, Unquoted):
                self._refuse_slip(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._sequence(keys)
        else:
            value = self._mapping(keys)
        if event.anchor:
            size = (self._values - values, self._characters - characters)
            self._anchors[event.anchor] = _Anchor(value, *size, self._deepest - len(keys))
        self._deepest = max(self._deepest, deepest)
        return value

    def _count(self, event: yaml.Event, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            self._fail(_line(event), f"is nested more than {MAX_DEPTH} deep")
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            limits = f"{MAX_VALUES} values or 1 MiB"
            self._fail(_line(event), f"the file grows past {limits} here, counting its aliases")

    def _scalar(self, event: yaml.ScalarEvent) -> str | None:
        if re.search(f"[{_UNDECODED}\ud800-\udfff]", event.value):
            self._fail(_line(event), "holds bytes that are not UTF-8; save the file as UTF-8")
        if event.style or event.tag == "tag:yaml.org,2002:str":
            return str(event.value)
        if quoted := _CURLY_QUOTED.fullmatch(event.value):
            return quoted[1]
        return None if event.value.lower() in _NULLS else Unquoted(event.value)

    def _refuse_slip(self, event: yaml.ScalarEvent) -> None:
        """To YAML, a whole file or section of ``key=value`` lines is one valid piece of text."""
        start = event.start_mark.index if event.start_mark else 0
        line = self.text[self.text.rfind("\n", 0, start) + 1 :].partition("\n")[0]
        if hint := _slip(line):
            self._fail(_line(event), hint)

    def _sequence(self, keys: Keys) -> list[object]:
        items: list[object] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            place = (*keys, str(len(items)))
            self.lines[place] = _line(event)
            items.append(self._node(event, place))
        return items

    def _mapping(self, keys: Keys) -> dict[str, object]:
        own: dict[str, tuple[str, object]] = {}
        merged: dict[str, tuple[str, object]] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._node(event, (*keys, ""))
            if not isinstance(key, str):
                self._fail(_line(event), "a key must be a name; quote a value that holds { or [")
            place = (*keys, squash(key))
            if place[-1] in own:
                first = self.lines[place]
                self._fail(_line(event), f"{show(key)} is already set on line {first}; keep one")
            self.lines[place] = _line(event)
            value = self._node(next(self._events), place)
            if key != "<<":
                own[place[-1]] = (str(key), value)
                continue
            for base in value if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    self._fail(_line(event), "<< merges sections only")
                merged = {squash(name): (name, item) for name, item in base.items()} | merged
        return dict((merged | own).values())

    def _fail_to_parse(self, error: yaml.MarkedYAMLError) -> NoReturn:
        lines = self.text.split("\n")
        marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark]
        for index in (*marks, marks[0] - 1):
            content = lines[index] if 0 <= index < len(lines) else ""
            if hint := _slip(content):
                self._fail(index + 1, hint)
        problem = str(error.problem)
        if "mapping values are not allowed" in problem or "<block" in problem:
            problem = "the indentation does not match the lines above, or a value holds ': '"
        elif error.context and len(set(marks)) > 1:
            problem += f", {error.context} that starts on line {marks[1] + 1}"
        self._fail(marks[0] + 1, f"is not valid YAML: {problem}")

    def _fail(self, line: int, cause: str) -> NoReturn:
        raise ConfigError(f"{self.name}:{line}: {cause}")


def _slip(line: str) -> str | None:
    """The usual reasons why a line is not ``key: value``."""
    if line.lstrip().startswith("```"):
        return "this is a Markdown fence, not YAML; delete the ``` lines"
    if item := re.fullmatch(r" *-([0-9]{1,9}) *(?:#.*)?", line):
        return f"write '- {item[1]}', with a space after the dash"
    match = re.match(r"(?i) *(?!npu:)([a-z_]\w{0,60})(?::(?=\S)| *[=\uff1a] *)([^#]{0,60})", line)
    return match and f"write '{match[1]}: {match[2].strip()}', with a plain colon and a space"


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1
