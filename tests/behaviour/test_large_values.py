"""Values that are too large for the pipe."""

import asyncio

import numpy
import pytest

import yatta
from support import jobs


async def test_large_values_cross_whole(each_role):
    array = numpy.arange(500_000.0).reshape(1000, 500)
    for value in (array, array.T, array[::2, ::3], {"nested": [array, array[:1]]}):
        numpy.testing.assert_equal(await each_role.run(jobs.echo, value), value)
    for value in (array.tobytes(), bytearray(array), "é" * 400_000, list(range(200_000))):
        echoed = await each_role.run(jobs.echo, value)
        assert (type(echoed), echoed == value) == (type(value), True)


@pytest.mark.parametrize("size", [10, 1_000_000])
async def test_arrays_arrive_writable_and_cut_off_from_the_callers(start, door, size):
    runtime = await start()
    blocker, visitor = runtime.submit(jobs.hold, door.path), await door.arrival()
    mine, frozen = numpy.ones(size), numpy.ones(size)
    frozen.flags.writeable = False
    calls = [runtime.submit(jobs.double_in_place, each) for each in (mine, frozen)]
    mine[:] = 5
    visitor.release()
    await blocker
    for result in await asyncio.gather(*calls):
        assert result.flags.writeable
        assert (result == 2).all()
    assert (mine == 5).all()


async def test_values_of_every_size_share_a_batch(each_role):
    values = [None, True, 1.5, 1 << 70, "\ud800", b"", [1], "x" * 2000, bytes(300_000)] * 20
    calls = [
        call
        for value in values
        for call in (each_role.submit(jobs.echo, value), each_role.submit(jobs.pid))
    ]
    echoed = (await asyncio.gather(*calls))[::2]
    assert [(type(each), each) for each in echoed] == [(type(each), each) for each in values]


async def test_native_code_that_writes_into_its_bytes_harms_no_other_call(each_role):
    zeros = bytes(16)
    calls = [each_role.submit(jobs.scribble_on, zeros) for _ in range(500)]
    assert set(await asyncio.gather(*calls)) == {"00" * 16}


async def test_a_retry_gets_the_arguments_as_they_were(start, tmp_path):
    runtime = await start()
    call = runtime.options(retries=1).run(jobs.double_then_die_once, numpy.ones(10**6), tmp_path)
    assert (await call == 2).all()


async def test_more_large_calls_than_descriptors_can_wait(start):
    runtime = await start(task_timeout_ms=0)
    values = [bytes([n % 256]) * 300_000 for n in range(300)]
    assert await asyncio.gather(*(runtime.submit(jobs.echo, each) for each in values)) == values


async def test_a_large_value_past_the_limit_is_refused(start):
    runtime = await start(max_payload_bytes=10**6)
    with pytest.raises(yatta.PayloadError, match="max_payload_bytes"):
        runtime.submit(jobs.echo, numpy.zeros(10**6))
