"""A host, as a program. It takes its options as JSON, and then orders, one on each line."""

import asyncio
import json
import logging
import os
import pkgutil
import sys
import time

import yatta
from yatta.jobs import JobQueue


async def main(database, workers=1, module="jobs.handlers", constants=(), cron=None, **options):
    for owner, name, value in constants:
        setattr(pkgutil.resolve_name(owner), name, value)
    runtime = yatta.create_runtime(
        subsystems=[yatta.define_subsystem("work", module)],
        cpu_workers=workers,
        io_workers=0,
        drain_timeout_ms=0,
    )
    jobs = JobQueue(database, runtime=runtime, **options)
    if cron:
        jobs.schedule("tick", yatta.ref("work", "echo"), cron=cron)
    async with runtime, jobs:
        print("ready", flush=True)
        while order := (await asyncio.to_thread(sys.stdin.readline)).split():
            match order:
                case ["call"]:
                    print(await runtime.submit(yatta.ref("work", "same"), "answered"), flush=True)
                case ["block", until_file]:
                    print("blocked", flush=True)
                    while not os.path.exists(until_file):
                        time.sleep(0.01)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    os.environ["HOST_PID"] = str(os.getpid())
    asyncio.run(main(**json.loads(sys.argv[1])))
