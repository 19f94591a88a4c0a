"""Reading and steering the sessions in a journal, with no agent at hand."""

from ._approvals import expire_approvals
from ._cancel import cancel_children, close_calls, end_run
from ._handle import Handle, wait_for_job
from ._history import Entry, Watch
from ._host import Host
from ._inbox import check_label, check_mailbox, post_mail
from ._jobs import check_is_root, check_monitor, new_id, queue_run, record_job, spec_for
from ._outbox import outbox_for
from ._reading import Snapshot, read_descendants, read_known, read_record, read_snapshot
from ._schedules import ScheduleInfo, change_schedule
from ._sessions import Sessions, open_sessions
from ._watcher import Watcher

__all__ = [
    "Entry",
    "Handle",
    "Host",
    "ScheduleInfo",
    "Sessions",
    "Snapshot",
    "Watch",
    "Watcher",
    "cancel_children",
    "change_schedule",
    "check_is_root",
    "check_label",
    "check_mailbox",
    "check_monitor",
    "close_calls",
    "end_run",
    "expire_approvals",
    "new_id",
    "open_sessions",
    "outbox_for",
    "post_mail",
    "queue_run",
    "read_descendants",
    "read_known",
    "read_record",
    "read_snapshot",
    "record_job",
    "spec_for",
    "wait_for_job",
]
