from django.conf import settings

import yatta

runtime = yatta.create_runtime(
    cpu_workers=1,
    kill_grace_ms=60_000,  # a task that is not interrupted will show
    preload=["yatta.django.setup"],
    subsystems=[
        yatta.define_subsystem("default", "yatta.django.tasks"),
        yatta.define_subsystem("io", "yatta.django.tasks", workload="io"),
    ],
)
jobs = yatta.jobs.JobQueue(settings.QUEUE, runtime=runtime)
