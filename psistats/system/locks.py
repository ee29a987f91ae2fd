"""The lock for the package's short critical sections."""

import os
import threading

# A fork waits for it, so that a child inherits neither a held lock nor half a change. There is only
# one, so that a fork cannot take several in the wrong order.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )
