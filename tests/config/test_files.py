"""Files as people save them, and files that must be refused."""

import json
import os
import re
import threading
from pathlib import Path

import jsonschema
import pytest
import yaml

from npu_strategy._config import Config, json_schema, load
from tests.config.support import CONFIGS, EXAMPLES, refusal

pytestmark = pytest.mark.no_device

PLUGIN = "allocator: {{kind: plugin, alloc: a, free: f, library: '{}'}}"


def _keys(change):
    return lambda text: re.sub(r"(?m)^([ -]*)(\w+):", lambda m: f"{m[1]}{change(m[2])}:", text)


def _upper_values(text):
    exact = "library|alloc|free|function|interface"  # Names that the system tells apart by case.
    return re.sub(rf"(?m)^([ -]*(?!(?:{exact}):)\w+:)(.*)", lambda m: m[1] + m[2].upper(), text)


VARIANTS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "comment in a code page": lambda text: f"# \u8bbe\u5907\n{text}".encode("gbk"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "trailing blanks": lambda text: text.replace("\n", " \t\n\t\n"),
    "tab after the colon": lambda text: text.replace(": ", ":\t"),
    "no-break spaces": lambda text: text.replace(" ", "\u00a0"),
    "all indented": lambda text: re.sub(r"(?m)^", "    ", text),
    "document markers": lambda text: f"---\n{text}...\n---\n",
    "upper-case keys": _keys(str.upper),
    "hyphens in keys": _keys(lambda key: key.replace("_", "-")),
    "camel-case keys": _keys(lambda key: key.title().replace("_", "")),
    "upper-case values": _upper_values,
    "json": lambda text: json.dumps(yaml.safe_load(text), indent=2),
    "json with tabs": lambda text: json.dumps(yaml.safe_load(text), indent="\t"),
    "dumped by pyyaml": lambda text: yaml.safe_dump(yaml.safe_load(text)),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_example_however_saved(write, variant):
    for example in EXAMPLES:
        text = example.read_text()
        assert load(write(VARIANTS[variant](text))) == load(write(text)), example.name


def test_there_is_an_example_for_each_allocator():
    kinds = {load(example).allocator.kind for example in EXAMPLES}
    assert kinds == {"caching", "direct", "arena", "plugin"}


def test_the_json_schema_is_current_and_agrees_with_the_loader():
    schema = json.loads((CONFIGS / "schema.json").read_text())
    assert schema == json_schema(), "run: npu-strategy check --schema > configs/schema.json"
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    for example in EXAMPLES:
        validator.validate(yaml.safe_load(example.read_text()))
    validator.validate({"allocator": "direct", "hccl": None})
    assert not validator.is_valid({"allocator": {"knid": "arena"}})
    assert not validator.is_valid({"runtime": "cuda"})


@pytest.mark.parametrize("text", ["# nothing\n", "---\n", "allocator:\nhccl: {}\nsim:\n"])
def test_empty_means_the_default(write, text):
    assert load(write(text)) == Config()


def test_aliases_and_merges(write):
    text = """
    runtime: sim
    sim:
      faults:
        - &slow {function: aclrtMemcpy, delay: 1ms}
        - {<<: *slow, function: aclrtMalloc}
    """
    faults = load(write(text)).sim.faults
    assert [(f.function, f.delay) for f in faults] == [("aclrtMemcpy", 1e-3), ("aclrtMalloc", 1e-3)]


def test_paths(write, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("LIBS", "/opt/my libs")
    for written, expected in {
        "./a.so": tmp_path / "conf/a.so",
        "~/a.so": "/home/me/a.so",
        "${LIBS}/A.so": "/opt/my libs/A.so",
        "$LIBS/a.so": "/opt/my libs/a.so",
        "$(touch x).so": tmp_path / "conf/$(touch x).so",
    }.items():
        config = load(write(PLUGIN.format(written), "conf/job.yaml"))
        assert config.allocator.library == Path(expected)


@pytest.mark.parametrize("name", ["a\u3000b.so", "a\tb.so", "a\u00a0b.so", "a\u200bb.so"])
@pytest.mark.parametrize("quote", "'\"")
def test_a_quoted_path_is_kept_as_written(write, name, quote):
    pasted = "\u200ballocator:\u00a0{kind: plugin, alloc: a, free: 'f\u200b', library:\t&a @}"
    config = load(write(pasted.replace("@", quote + name + quote)))
    assert (config.allocator.library.name, config.allocator.free) == (name, "f")


def test_an_anchor_may_be_used_again(write):
    config = load(write("devices: &n 2\nhccl: {buffer_size: &n 3, exec_timeout: *n}"))
    assert config.hccl.exec_timeout == 3


def test_a_preset_wins_over_a_file_of_its_name(write):
    write("devices: 2", "sim")
    assert load("sim").runtime == load("SIM").runtime == "sim"
    assert load("./sim").devices == load(Path("sim")).devices == 2


def test_a_pipe_can_be_read_more_than_once():
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_text, args=["devices: 3"]).start()
    assert load("pipe").devices == 3
    reader, writer = os.pipe()
    os.write(writer, b"devices: 2")
    os.close(writer)
    assert [load(f"/dev/fd/{reader}").devices for _ in range(2)] == [2, 2]
    os.close(reader)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\ndevcies: 2", "2: devcies: unknown key; did you mean 'devices'?"),
        (
            "hccl:\n  exec_timout: 1h",
            "2: hccl.exec_timout: unknown key; did you mean 'exec_timeout'",
        ),
        ("allocator:\nkind: arena", "2: kind: unknown key; it belongs indented under 'allocator'"),
        ("hccl:\n  runtime: sim", "2: hccl.runtime: unknown key; it belongs at the top level"),
        ("comm:\n  zzz: 1", "2: comm.zzz: unknown key; the keys here are transport"),
        ("devices: 1\n\nDevices: 2", "3: 'Devices' is already set on line 1"),
        ("allocator:\n\tkind: direct", "2: is indented with a tab"),
        ("devices:\n  -1", "2: write '- 1'"),
        ("devices:\n  - 0\n  -1", "3: write '- 1'"),
        ("runtime:sim", "1: write 'runtime: sim'"),
        ("devices: 2\nruntime:sim\nversion: 1", "2: write 'runtime: sim'"),
        ("runtime = sim\ndevices = 2", "1: write 'runtime: sim'"),
        ("devices: 2\nruntime\uff1asim", "2: write 'runtime: sim'"),
        ("allocator:\n  kind:direct", "2: write 'kind: direct'"),
        ("hccl:\n  interface: a\n    base_port: 2", "3: is not valid YAML: the indentation"),
        ("devices: [0, 1\nruntime: sim", "2: is not valid YAML"),
        ("devices: 1\n---\ndevices: 2", "3: a second document"),
        ("```yaml\ndevices: 1\n```", "1: is not valid YAML: found character '`'"),
        ("\n", " is empty"),
        ("devices: *some", "1: is not valid YAML: found undefined alias 'some'"),
        ("hccl: [1]", "1: hccl: expected settings such as 'connect_timeout: ...', got a list"),
        (b"\nhccl: {interface: \xe9th0}", "2: holds bytes that are not UTF-8"),
        (b"\x7fELF\x02\x01", "1: holds the control character 0x7f"),
    ],
)
def test_mistakes_give_file_line_cause_and_fix(write, text, message):
    assert refusal(write(text)).startswith(f"job.yaml:{message}")


def test_all_mistakes_are_reported_at_once(write):
    message = refusal(write("runtime: gpu\ndevices: 0\nhcl:"))
    assert re.findall(r"job.yaml:(\d)", message) == ["1", "2", "3"]


def test_a_stock_accelerate_file_is_recognised(write):
    stock = "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_NPU\ngpu_ids: all\n"
    assert "this is an Accelerate config file" in refusal(write(stock))


def test_files_that_are_not_there(write):
    write("", "job.yaml")
    assert "no such file or preset; did you mean 'job.yaml'?" in refusal("job.yml")
    assert "the presets are: sim" in refusal("nowhere/else")
    assert "is a directory" in refusal(".")
    assert "cannot be read" in refusal("x" * 300)
    assert "expected a path" in refusal(None)


def test_loading_runs_no_code(write):
    assert "is not allowed" in refusal(write("devices: !!python/object/apply:os.mkdir [ran]"))
    assert not Path("ran").exists()


def _multiplied(first):
    levels = (f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12))
    return "\n".join([f"a0: &a0 {first}", *levels])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        pytest.param("#" * (1 << 20) + "\n", "larger than 1 MiB", id="large"),
        pytest.param("a: " + "[" * 100_000, "nested more than 32 deep", id="deep"),
        pytest.param(
            "\n".join(["a0: &a0 x", *(f"a{n + 1}: &a{n + 1} [*a{n}]" for n in range(40))]),
            "nested more than 32 deep",
            id="deep by aliases",
        ),
        pytest.param(_multiplied("x"), "counting its aliases", id="many aliases"),
        pytest.param(_multiplied("x" * 100_000), "counting its aliases", id="long aliases"),
        pytest.param(f"a: [{'1,' * 400_000}]", "grows past 10000 values", id="many"),
        pytest.param("a: &a [*a]", "nested more than 32 deep", id="cycle"),
    ],
)
def test_limits(write, text, cause):
    assert cause in refusal(write(text))
