"""Findings about the run as a whole: whether it ended well, and whether anything was checked."""

import signal
import textwrap
from collections.abc import Iterator
from dataclasses import replace

from npu_strategy._config import Config
from npu_strategy._sim.preflight.records import Ending, Entry, Record
from npu_strategy.cli.preflight.keeper import Outcome

_PARTIAL = "The findings and the peaks cover only what ran until then."
_OUT_OF_MEMORY = "The kernel kills a process when the host, which holds the NPUs' memory, runs out."
# The errors that an overlay gives where the real file system would not.
_OVERLAY_ERRORS = (
    "Invalid cross-device link",
    "Device or resource busy",
    "Read-only file system",
    "Value too large",
)


def findings_of(outcome: Outcome) -> Iterator[Entry]:
    """Yields whatever went wrong with the job or with one of its processes."""
    if outcome.interruption:
        yield _failed(f"the job was interrupted by {outcome.interruption}", _PARTIAL)
    elif outcome.status:
        yield _bad_status(outcome)
    if not outcome.has_all_records:
        remedy = "Keep the job from emptying /var/tmp and /tmp, where they are."
        yield _failed("the job deleted preflight's records", "Findings may be missing.", remedy)
    for record in outcome.records:
        yield from _exit_causes(record, outcome)
        if entry := _of_process(record, outcome):
            yield entry
    if not (outcome.status or outcome.was_stopped or outcome.interruption):
        yield from _left_running(outcome)
    if not any(record.launches for record in outcome.records):
        remedy = 'Ask for one, as with accelerator="npu" or .to("npu").'
        message = "nothing ran on an NPU, so nothing was checked"
        yield Entry("not_checked", "error", "", message, "", "" if outcome.status else remedy)
    elif outcome.step_limit and not outcome.status and not outcome.steps:
        message = "--steps was given, but the job took no optimizer step"
        evidence = (
            "It did not train, or its optimizer is not one of torch.optim, or its gradients always "
            "overflowed, so that a GradScaler skipped every step."
        )
        yield Entry("not_checked", "warning", "", message, evidence, "")


def idle_devices(outcome: Outcome, config: Config) -> Iterator[Entry]:
    """Reports devices that the job left unused. It is a warning if the user has named them."""
    chosen = config.sim.devices if config.devices == "all" else config.devices
    offered = chosen if isinstance(chosen, int) else len(chosen)
    used = len({device for record in outcome.records for device in record.peaks})
    # Under --shapes-only one rank stands for the others.
    has_stand_ins = any(record.findings.ranks > 1 for record in outcome.records)
    if 0 < used < offered and not (outcome.status or has_stand_ins):
        message = f"The job used {used} of its {offered} devices, and the others stayed idle."
        remedy = (
            "To use them all, start a rank for each, and count them with torch.npu.device_count() "
            "and not with torch.cuda's."
        )
        severity = "note" if config.devices == "all" else "warning"
        yield Entry("not_checked", severity, "", message, "", remedy)


def _left_running(outcome: Outcome) -> Iterator[Entry]:
    """Reports each process that had to be killed, since it may have been about to use an NPU."""
    idle_workers = {r.process for r in outcome.records if r.findings.is_worker and not r.launches}
    for process, command in outcome.killed.items():
        # A fork server or a resource tracker stays for as long as any worker does.
        if process not in idle_workers and " -c from multiprocessing." not in command:
            message = "the job ended while a process was still running, so preflight killed it"
            yield _failed(message, _it_ran(command), "Have the job wait for it, or terminate it.")


def _bad_status(outcome: Outcome) -> Entry:
    message = f"the job ended with status {outcome.status}"
    if outcome.status == 128 + signal.SIGKILL:
        return _failed(f"{message}: it was killed", f"{_PARTIAL} {_OUT_OF_MEMORY}")
    return _failed(message, _PARTIAL, f"Mend its error first.{_overlay_hint(outcome)}")


def _overlay_hint(outcome: Outcome) -> str:
    """Returns a hint at preflight's overlay, unless the job is known to have another error."""
    causes = [
        entry.evidence
        for record in outcome.records
        for entry in (*record.findings.entries, *record.findings.exit_causes)
        if entry.kind in ("failed", "memory") and entry.severity == "error" and entry.file
    ]
    errors = [e for e in _OVERLAY_ERRORS if not causes or any(e in cause for cause in causes)]
    if not (outcome.writes and errors):
        return ""
    quoted = " or ".join(f'"{error}"' for error in errors)
    return f" If it is {quoted}, holding back the job's writes may be the cause: see --keep-writes."


def _of_process(record: Record, outcome: Outcome) -> Entry | None:
    if record.ending is Ending.UNSAVED:
        remedy = "Free some space in /var/tmp and /tmp."
        return _failed("a process could not save its findings", "They are missing here.", remedy)
    if not record.is_whole:
        evidence = "It had found an error or a warning that is missing here."
        remedy = "Let the process end by itself."
        return _failed("a process was killed before it had saved its findings", evidence, remedy)
    if not outcome.status:
        return _hidden_failure(record, outcome)
    # A job that failed has its finding already, and lacks only a line. After an exception, a
    # launcher may have killed the other ranks itself.
    if record.last_line and _was_killed(record, outcome) and not _has_exception(outcome):
        return _killed(record, "error")
    return None


def _exit_causes(record: Record, outcome: Outcome) -> Iterator[Entry]:
    """Yields the exception or the call of `sys.exit` that gave a process its bad status."""
    known = {(entry.file, entry.line, entry.evidence) for entry in record.findings.entries}
    for cause in record.findings.exit_causes if record.exit_status else ():
        if cause.file and (cause.file, cause.line, cause.evidence) not in known:
            yield cause if outcome.status else replace(cause, severity=_severity(record))


def _has_exception(outcome: Outcome) -> bool:
    """Says whether a process that used an NPU has ended by itself with a bad status."""
    return any(record.launches and record.exit_status for record in outcome.records)


def _hidden_failure(record: Record, outcome: Outcome) -> Entry | None:
    """Returns how a process failed although the job did not, as in `python train.py | tee log`."""
    if record.exit_status:
        message = f"{_subject(record)} ended with status {record.exit_status}"
        evidence = f"{_it_ran(record.findings.command)} {_PARTIAL}"
        return Entry("failed", _severity(record), "", message, evidence, "Mend its error first.")
    return _killed(record, _severity(record)) if _was_killed(record, outcome) else None


def _severity(record: Record) -> str:
    """Returns how grave a process's failure is, in a job that has ended well."""
    facts = record.findings
    # A worker's parent may have dealt with its end, and a script may have asked a question.
    return "warning" if facts.is_worker or (facts.is_inline and not record.launches) else "error"


def _was_killed(record: Record, outcome: Outcome) -> bool:
    """Says whether a process was killed or crashed, other than by preflight."""
    # SIGTERM is how a job dismisses a helper, such as a server.
    was_dismissed = record.was_terminated or record.process in outcome.killed
    # A DataLoader's workers leave from a signal handler of torch's, which records nothing.
    is_loader = record.findings.is_worker and not record.launches
    return record.ending is Ending.NONE and not (was_dismissed or is_loader)


def _killed(record: Record, severity: str) -> Entry:
    """Returns the finding for a kill or a crash, at the line of the process's last operator."""
    file, _, line = record.last_line.rpartition(":")
    message = f"{_subject(record)} was killed or crashed{', in or after this line' if file else ''}"
    evidence = f"{_it_ran(record.findings.command)} {_PARTIAL} {_OUT_OF_MEMORY}"
    remedy = "If memory ran out, use --shapes-only. For a crash, set PYTHONFAULTHANDLER=1."
    place = (file, int(line)) if file and line.isdecimal() else (None, None)
    return Entry("failed", severity, "", message, evidence, remedy, *place)


def _subject(record: Record) -> str:
    return "a worker" if record.findings.is_worker else "a process"


def _it_ran(command: str) -> str:
    return f"It ran `{textwrap.shorten(command, 200, placeholder=' ...')}`."


def _failed(message: str, evidence: str, remedy: str = "") -> Entry:
    return Entry("failed", "error", "", message, evidence, remedy)
