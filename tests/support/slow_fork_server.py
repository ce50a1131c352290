"""Preloading this module delays the fork server after each fork, as a busy machine can."""

import os
import time

os.register_at_fork(after_in_parent=lambda: time.sleep(0.3))
