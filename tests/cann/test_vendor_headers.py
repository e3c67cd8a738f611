"""Our declarations of CANN's ABI, compiled against the headers in the installed torch-npu wheel."""

import os
import re
import shlex
import subprocess

import pytest

from npu_strategy._backend.installation import Installation
from npu_strategy._build.part import SOURCE_ROOT
from tests.support.lanes import needs_torch_npu

pytestmark = needs_torch_npu

HEADERS = sorted((SOURCE_ROOT / "cann").glob("*.h"))
TEXT = "\n".join(header.read_text() for header in HEADERS)

CONSTANTS = re.findall(r"\b(\w+) =\s[^;,]+[;,]\s+// ((?:ACL|HCCL)_\w+)", TEXT)
CONFIG = re.search(r"struct CommConfig \{.*?\n\};", TEXT, re.DOTALL)[0]
CONFIG_FIELDS = re.findall(r"(\w+)(?:\[\d+\])? = [^;]+;\s+// ((?:hccl|acl)\w+)", CONFIG)
TYPES = re.findall(r"(?:using|struct) (\w+) [^\n]*// ((?:acl|Hccl)\w+)", TEXT)
FUNCTION_LISTS = re.findall(r"#define (NPU_\w+_FUNCTIONS)\(X\)", TEXT)

# Two types are alike if a caller cannot tell them apart in registers or in memory.
ALIKE = """
#include <type_traits>
template <class A, class B> struct Alike {
  static constexpr bool value = sizeof(A) == sizeof(B) && alignof(A) == alignof(B) &&
      std::is_class_v<A> == std::is_class_v<B> && std::is_pointer_v<A> == std::is_pointer_v<B> &&
      std::is_floating_point_v<A> == std::is_floating_point_v<B> &&
      (std::is_enum_v<A> || std::is_enum_v<B> || std::is_signed_v<A> == std::is_signed_v<B>);
};
template <> struct Alike<void, void> : std::true_type {};
// Ours is the vendor's without its newest fields. It states its own length.
template <> struct Alike<npu::cann::CommConfig, HcclCommConfig>
    : std::bool_constant<sizeof(npu::cann::CommConfig) <= sizeof(HcclCommConfig)> {};
template <class A, class B>
struct Alike<A*, B*> : Alike<std::remove_cv_t<A>, std::remove_cv_t<B>> {};
template <class R, class... A, class S, class... B> struct Alike<R(A...), S(B...)> {
  static constexpr bool value = Alike<R, S>::value && (Alike<A, B>::value && ...);
};
"""


def compile_checks(tmp_path, checks):
    wheel = Installation.find().torch_npu.directory / "include"
    source = tmp_path / "check.cpp"
    includes = ["<acl/acl.h>", "<hccl/hccl.h>", *(f'"cann/{header.name}"' for header in HEADERS)]
    lines = [f"#include {name}" for name in includes]
    source.write_text("\n".join([*lines, ALIKE, "namespace npu::cann {", *checks, "}"]))
    directories = [wheel, wheel / "third_party/acl/inc", wheel / "third_party/hccl/inc"]
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++20", "-fsyntax-only", "-w"]
    command += [f"-I{directory}" for directory in (SOURCE_ROOT, *directories)]
    return subprocess.run([*command, source], capture_output=True, text=True)


def prototype(result, name, parameters):
    return f"static_assert(Alike<{result} {parameters}, decltype(::{name})>::value);"


@pytest.mark.smoke
def test_constants_types_and_prototypes_agree(tmp_path):
    assert len(CONSTANTS) == len(re.findall(r"// (?:ACL|HCCL)_\w+$", TEXT, re.MULTILINE)) > 60
    assert len(TYPES) >= 8
    assert len(FUNCTION_LISTS) >= 3
    assert len(CONFIG_FIELDS) >= 8
    checks = ["constexpr auto magic = CommConfig{}.magic;"]
    checks += [f"static_assert(long({ours}) == long({theirs}));" for ours, theirs in CONSTANTS]
    checks += [
        f"static_assert(offsetof(CommConfig, {ours}) == offsetof(HcclCommConfig, {theirs}));"
        for ours, theirs in CONFIG_FIELDS
    ]
    checks += [f"static_assert(Alike<{ours}, ::{theirs}>::value);" for ours, theirs in TYPES]
    checks.append(f"#define CHECK(r, name, p) {prototype('r', 'name', 'p')}")
    checks += [f"{functions}(CHECK)" for functions in FUNCTION_LISTS]
    result = compile_checks(tmp_path, checks)
    assert result.returncode == 0, result.stderr


def test_the_check_notices_a_wrong_prototype(tmp_path):
    wrong = prototype("AclStatus", "aclrtMalloc", "(void**, uint32_t, MallocPolicy)")
    assert "static assertion failed" in compile_checks(tmp_path, [wrong]).stderr
