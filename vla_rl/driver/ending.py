"""However a job ends, the user is told why, and what is kept. The run's folder gets the same report."""

import contextlib
import os
import socket
import sys
import traceback
from collections.abc import Iterator

from vla_rl.errors import InputError, RunError, Stopped
from vla_rl.reports.pages.report import write_report
from vla_rl.runs.claim import Claim
from vla_rl.runs.folder import FAILURE, PAGE, RECORD, RunFolder
from vla_rl.runs.loggers import never_fatal
from vla_rl.runs.retention import last_good_step
from vla_rl.runtime.stopping import StopRequest
from vla_rl.utils.disk import write_whole
from vla_rl.utils.failures import Failure, ProcessFailed, without_secrets
from vla_rl.utils.logs import excerpt


class Ending:
    def __init__(self, claim: Claim, stop: StopRequest, has_page: bool) -> None:
        self._claim, self._folder, self._stop, self._has_page = claim, claim.folder, stop, has_page

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """A continued run that is refused before it has done anything stays as it was. So does a finished one."""
        claim, folder, stop = self._claim, self._folder, self._stop
        try:
            yield
        except KeyboardInterrupt:
            if not claim.undo(only_if_finished=True):
                self.write_page()
            if stop.signal is None:
                raise
            late = ", without waiting for a save (faults.stop_timeout)" if stop.forced else ""
            raise Stopped(f"Stopped by {stop.signal.name}{late}. {_what_is_kept(folder)}", stop.signal) from None
        except Exception as raised:
            folder.follow_move()
            error = raised if isinstance(raised, InputError | RunError) else ProcessFailed(_driver_failure(raised))
            text = without_secrets(f"{error}\n{_what_is_kept(folder)}".rstrip())
            if folder.path.exists() and not claim.undo(only_if_finished=not isinstance(error, InputError)):
                if isinstance(error, ProcessFailed):
                    folder.record_fault(error.failure, replaced=None)
                with contextlib.suppress(OSError):
                    write_whole(folder.path / FAILURE, text + "\n")
                    text += f"\nThis report is in {folder.path / FAILURE}."
                self.write_page()
            raise (InputError if isinstance(error, InputError) else RunError)(text) from None

    def write_page(self, only_if_outdated: bool = False) -> None:
        page, record = self._folder.path / PAGE, self._folder.path / RECORD
        if only_if_outdated and page.is_file() and page.stat().st_mtime >= record.stat().st_mtime:
            return
        if self._has_page and self._folder.metrics.rows and not self._stop.forced:
            with never_fatal("Writing report.html"):
                write_report([self._folder.path], page)


@contextlib.contextmanager
def showing_tracebacks(enabled: bool) -> Iterator[None]:
    """For `in_process=true`. Of our own errors it shows the cause, such as an exception in a custom loss."""
    try:
        yield
    except Exception as error:
        if enabled and (original := error.__cause__ if isinstance(error, InputError | RunError) else error):
            print(without_secrets("".join(traceback.format_exception(original))), end="", file=sys.stderr)
        raise


def _driver_failure(error: Exception) -> Failure:
    log = excerpt("".join(traceback.format_exception(error)))
    cause, advice = f"raised {error!r}", "If no plugin of yours is in these lines, please report it as a bug."
    return Failure(
        "the driver", "exception", cause, "running the job", socket.gethostname(), os.getpid(), None, log, advice
    )


def _what_is_kept(folder: RunFolder) -> str:
    command = f"With output_dir={folder.path}, the same command" if folder.moved_from else "The same command"
    if steps := folder.saved_steps():
        good = last_good_step(folder.metrics.rows, steps)
        kept = f"{command} continues from {folder.checkpoint(steps[-1])}."
        if good and good != steps[-1] and folder.metrics.rows[-1].get("rollout/success_rate") == 0:
            kept += f" The last checkpoint that was seen to succeed is {folder.checkpoint(good)}."
        return kept
    if not folder.path.exists():
        return ""
    if recorded := folder.recorded.rows:
        return f"{command} continues the run, with the {len(recorded)} episodes that it has recorded."
    if finished := [row for row in folder.episodes.rows if row["step"] == 0]:
        return f"{command} continues the run, with the {len(finished)} evaluation episodes that it has finished."
    return "No step had been saved."
