"""Help for the tests of programs that use Yatta.

`_threads` is a launcher that runs the ordinary workers on threads. So this may import `_launch`,
`_wire` and `_worker`, besides `_executor`, `jobs` and `runtime` (the public names and `_control`).
"""

from yatta.testing._inline import inline
from yatta.testing._jobs import jobs

__all__ = ["inline", "jobs"]
