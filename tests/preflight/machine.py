"""A small machine with mounts of its own, on which jobs run as root or as an ordinary user."""

import multiprocessing
import os
import shutil
import stat
import tempfile
import traceback
from pathlib import Path

import pytest

from npu_strategy.cli.preflight import job, keeper, linux
from npu_strategy.cli.preflight.isolation import foreign, namespace

USER, GROUP, TEAM = 54321, 54322, 54323
ODD = "odd, name: with\\ a\nnewline and \udcff"
_IS_ROOT = os.geteuid() == 0
# `make test` runs each case once, as a user who is not root.
USERS = [
    pytest.param("ourselves", marks=[pytest.mark.full] if _IS_ROOT else []),
    pytest.param(
        "ordinary",
        marks=pytest.mark.skipif(not _IS_ROOT, reason="only root can become another user"),
    ),
]
_CACHE_VARIABLES = (
    "HF_",
    "HUGGINGFACE_",
    "MODELSCOPE_",
    "TORCH_HOME",
    "TORCH_EXTENSIONS",
    "XDG_CACHE_HOME",
    "NPU_STRATEGY_CACHE",
)
_PR_SET_DUMPABLE = 4


class Machine:
    """A case adds files and mounts, calls `log_in`, and then runs jobs in `project`."""

    def __init__(self, root, user):
        self.root, self.is_ordinary = root, user == "ordinary"
        self.home, self.project, self.tmp = root / "home", root / "home/project", root / "tmp"
        self.project.mkdir(parents=True)
        self.tmp.mkdir()
        self._owners = {}

    def write(self, *names, text="real"):
        for name in names:
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def mount(self, name, kind="tmpfs", options="mode=755"):
        (self.root / name).mkdir(parents=True, exist_ok=True)
        linux.mount(kind, self.root / name, 0, kind, options)

    def give(self, name, user, group, mode):
        """Gives a path to somebody else, if the job is the ordinary user's."""
        self._owners[self.root / name] = user, group, mode

    def log_in(self):
        for name in [name for name in os.environ if name.startswith(_CACHE_VARIABLES)]:
            del os.environ[name]
        os.environ.update(HOME=str(self.home), TMPDIR=str(self.tmp), PATH=os.defpath)
        tempfile.tempdir = None
        foreign._BUDGET = 200  # The rest would be spent on the system's directories.
        os.chdir(self.project)
        if not self.is_ordinary:
            return
        for path in self.root.rglob("*"):
            os.chown(path, USER, GROUP, follow_symlinks=False)
        for path, (user, group, mode) in self._owners.items():
            os.chown(path, user, group, follow_symlinks=False)
            if not path.is_symlink():
                path.chmod(mode)
        os.setgroups([TEAM])
        os.setgid(GROUP)
        os.setuid(USER)
        linux.prctl(_PR_SET_DUMPABLE, 1)  # As after starting a program.

    def files(self):
        """Returns all that can be told of each file, but for when it was last read."""
        found = {}
        for path in self.root.rglob("*"):
            status = path.lstat()
            facts = status.st_mode, status.st_uid, status.st_nlink
            if stat.S_ISREG(status.st_mode):
                facts += status.st_mtime_ns, path.read_bytes()
            found[str(path.relative_to(self.root))] = facts
        return found

    def run(self, script, *arguments, **options):
        """Runs a shell script that must succeed. `$0` is the machine's root."""
        command = [shutil.which("sh"), "-exc", script, str(self.root), *arguments]
        outcome = job.run(keeper.Job(command, **options))
        assert outcome.status == 0
        return outcome

    def run_held_back(self, script, *arguments):
        """Runs a script that must change nothing, and returns what it would have changed."""
        before = self.files()
        self.writes = self.run(script, *arguments).writes
        assert self.files() == before
        prefix = f"{self.root}/"
        return {change.path.removeprefix(prefix): change.change for change in self.writes.changes}


def on_a_machine(case, user, *arguments):
    """Calls `case` with a new machine, in a fork that has a mount namespace of its own."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        Path(name).chmod(0o755)
        failures, report = multiprocessing.Pipe(duplex=False)
        if (child := os.fork()) == 0:
            try:
                namespace.enter()
                linux.mount("tmpfs", Path("/dev/shm"), 0, "tmpfs")
                case(Machine(Path(name).resolve(), user), *arguments)
                report.send(None)
            except BaseException:
                report.send(traceback.format_exc())
            finally:
                os._exit(0)
        report.close()
        failure = failures.recv()
        os.waitpid(child, 0)
    if failure:
        pytest.fail(ascii(failure).replace("\\n", "\n"), pytrace=False)


def as_each_user(case):
    """Makes a test of a function that takes a machine."""

    @pytest.mark.parametrize("user", USERS)
    def test(user):
        on_a_machine(case, user)

    return test
