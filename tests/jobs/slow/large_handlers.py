"""Many of these run at once on one io worker, and end together."""

import asyncio
import os


async def large_result(go_file):
    while not os.path.exists(go_file):
        await asyncio.sleep(0.05)
    return "x" * (2**20 - 100)
