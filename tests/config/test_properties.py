"""Whatever the input, the result is a configuration that children can inherit, or a message."""

import os
import random
from contextlib import suppress

import pytest

from npu_strategy._config import Config, activate, active
from npu_strategy._config.section import Section
from npu_strategy._config.sim import Fault
from npu_strategy._config.variables import ALLOC_CONF, variables_of
from npu_strategy.errors import ConfigError
from tests.config.support import EXAMPLES, new_process

pytestmark = pytest.mark.no_device

FRAGMENTS = [
    *" \t\n\r:,-[]{}#&*!|>'\"%@`?~$.\\\0",
    *("&a ", "*a", "<<: ", "? ", "- ", "---\n", "...\n", "!!binary ", "%YAML 9.9\n", "${", "\x85"),
    *('"\\U99999999"', '"\\ud800"', '"\\0"', "~nobody-at-all/", "\u2028", "\u0663", "\u00b2"),
    *("9" * 5000, "1e999", "1e-99", ".inf", ".nan", "-1", "0", "no", "null", "GiB", "\U0001f600"),
]
VALUES = [
    *FRAGMENTS,
    *(None, True, False, 0, 1, 2, 64, -1, 0.5, 1e300, float("nan"), 10**5000, b"x", object()),
    *([], [None], [[0]], [1, 0], {}, {1: 2}, {"a": {"b": [1.5]}}, {None: {0}}, (), {0}, "\ud800"),
    *("80%", "1e-30%", "0.123456789012345678", "2GiB", "1.0000001GiB", "5min", "1us", "auto"),
]


def settings(section=Config, keys=()):
    for name, info in section.model_fields.items():
        yield (*keys, name)
        inner = Fault if name == "faults" else info.annotation
        if isinstance(inner, type) and issubclass(inner, Section):
            yield from settings(inner, (*keys, name))


def mutated(text, rng):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(text) + 1)
        lines = text.splitlines(keepends=True) or [""]
        line = rng.randrange(len(lines))
        key = lines[line].partition(":")[0]
        replacements = ("", lines[line] * 2, f" {lines[line]}", f"{key}: {rng.choice(FRAGMENTS)}\n")
        text = rng.choice(
            [
                text[:at],
                text[:at] + text[at + rng.randint(1, 5) :],
                text[:at] + rng.choice(FRAGMENTS) + text[at:],
                *("".join([*lines[:line], new, *lines[line + 1 :]]) for new in replacements),
            ]
        )
    raw = text.encode(rng.choice(["utf-8"] * 5 + ["utf-16", "gbk"]), "replace")
    return raw[:-1] if rng.random() < 0.1 else raw


def accepted(source):
    with new_process():
        try:
            config = activate(source)
        except ConfigError as error:
            message = str(error)
        else:
            with new_process():
                assert active() == config, source
            return True
    assert 10 < len(message) < 4000
    assert "Value error" not in message
    return False


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_mutated_files(write, example):
    rng = random.Random(example.name)
    lines = example.read_text().splitlines()
    text = "".join(f"{code}\n" for line in lines if (code := line.partition("#")[0].rstrip()))
    outcomes = {accepted(write(mutated(text, rng))) for _ in range(150)}
    assert outcomes == {True, False}


def test_any_value_in_any_setting():
    rng = random.Random(0)
    outcomes = set()
    for keys in settings():
        for value in rng.sample(VALUES, 25):
            for key in reversed(keys):
                value = {key: value}
            outcomes.add(accepted({"runtime": "sim"} | value))
    assert outcomes == {True, False}


def test_any_text_in_any_variable():
    rng = random.Random(0)
    texts = [value for value in VALUES if isinstance(value, str)]
    outcomes = set()
    for name in (ALLOC_CONF, "ASCEND_RT_VISIBLE_DEVICES", *(v.name for v in variables_of("sim"))):
        for text in rng.sample(texts, 25):
            with new_process():
                with suppress(ValueError):  # No variable can hold it.
                    os.environ[name] = text
                outcomes.add(accepted({"runtime": "sim"}))
    assert outcomes == {True, False}
