"""TLS, proxies, keep-alive and the access log."""

import pytest

FORWARDED = "x-forwarded-for: 192.0.2.7\r\nx-forwarded-proto: https\r\n"
TLS = ("--ssl-certfile", "cert.pem", "--ssl-keyfile", "key.pem")


async def test_behind_a_proxy(serve):
    server = await serve("--root-path", "/shop/", "--access-log", "--timeout-keep-alive-ms", 0)
    client = await server.connect()
    seen = (await client.request("/request", headers=FORWARDED)).json()
    assert seen == {"client": "192.0.2.7", "scheme": "https", "root_path": "/shop", "size": 0}
    assert await client.reader.read() == b""
    await server.logged(r'192.0.2.7:0 - "GET /shop/request HTTP/1.1" 200')
    assert (await server.request("/readyz")).status == 200


async def test_over_tls_with_no_trusted_proxy(serve, trust):
    server = await serve(
        *(*TLS, "--ssl-keyfile-password", "secret"),
        *("--header-timeout-ms", 500, "--forwarded-allow-ips", "192.0.2.0/24"),
    )
    client = await server.connect(ssl=trust)
    seen = (await client.request("/request", bytes(300_000), FORWARDED)).json()
    assert seen == {"client": "127.0.0.1", "scheme": "https", "root_path": "", "size": 300_000}
    assert (await client.request("/", headers=f"a: {'b' * 70_000}\r\n")).status == 431

    silent, stalled, plain = [await server.connect() for _ in range(3)]
    stalled.writer.write(b"\x16\x03\x01")
    plain.send("/")
    for each in (silent, stalled, plain):
        assert b"HTTP" not in await each.reader.read()
    assert await server.stop() == 0
    assert " on https://" in server.log
    assert not any(each in server.log for each in ("Traceback", "ERROR", "GET"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(TLS, "--ssl-keyfile-password"), (TLS[2:], "needs --ssl-certfile")],
)
async def test_tls_files_that_cannot_be_used_get_one_line(launch, trust, arguments, message):
    server = await launch(*arguments)
    assert await server.exit_code() == 1
    (line,) = server.log.splitlines()
    assert message in line


async def test_an_idle_connection_does_not_use_up_the_drain_of_a_restart(serve):
    server = await serve("--drain-timeout-ms", 4000)
    idle = await server.connect()
    await idle.request("/request")
    assert await server.restart() == "complete"
    assert await idle.reader.read() == b""
    assert 2 <= float(await server.logged(r"ended its drain after ([\d.]+) s")) < 4
