"""The lock that is held while LLVM is in use. A fork waits for it, or the child would inherit LLVM half changed.

Hooks run before a fork in the reverse of the order they were registered in. A module whose own hook waits for a whole
compilation imports this one first, so that the compilation can still take the lock.
"""

from __future__ import annotations

import os
import threading

llvm_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=llvm_lock.acquire, after_in_parent=llvm_lock.release, after_in_child=llvm_lock.release)
