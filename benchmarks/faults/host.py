"""The process that owns the pool for one case. It leaves its verdict in a mark."""

import asyncio
import sys
import traceback

from benchmarks.faults import marks
from benchmarks.faults.matrix import FAULTS
from benchmarks.faults.pools import POOLS
from benchmarks.faults.rig import NO_VERDICT, PASS, Failed, Rig


async def judge(rig: Rig, row: int) -> None:
    try:
        await FAULTS[row].in_host(rig)
    except Failed as failure:
        marks.put("verdict", failure)
    except Exception:
        traceback.print_exc()
        marks.put("verdict", NO_VERDICT)
    else:
        marks.put("verdict", PASS)


if __name__ == "__main__":
    rig = Rig(POOLS[sys.argv[1]])
    # Not asyncio.run: it would set a SIGINT handler, and on its way out wait for stuck calls.
    asyncio.new_event_loop().run_until_complete(judge(rig, int(sys.argv[2])))
