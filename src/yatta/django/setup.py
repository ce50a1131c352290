"""Sets Django up in workers: `create_runtime(preload=["yatta.django.setup"])`.

In any other process, such as a test that runs its handlers inline, importing this does nothing.
"""

from yatta.django._startup import set_up_workers as _set_up_workers

_set_up_workers()
