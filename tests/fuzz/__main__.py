"""`python -m fuzz TARGET [libFuzzer's flags]`, as `make fuzz` runs it."""

import sys

import atheris

with atheris.instrument_imports(include=["yatta.db._scripts", "fuzz"]):
    from fuzz import oracles
    from yatta._wire.framing import encode

# Coverage cannot see into SQLite or a regular expression, so these are spelled out.
WORDS = [
    *("CREATE ", "TEMP ", "TEMPORARY ", "TRIGGER ", "EXPLAIN ", "BEGIN ", "END", "end ", "CASE "),
    *("CREATE TRIGGER t ", ";END;", "SELECT 1", "--", "/*", "*/", "''", "\r\n"),
    *";;;'\"`[] \n\t\v\f\xa0\u2028\ufeff$_\xe9",
]


def frames(data):
    source = atheris.FuzzedDataProvider(data)
    stream = b""
    for _ in range(source.ConsumeIntInRange(0, 6)):  # chance alone would seldom make a header
        kind, size = source.ConsumeIntInRange(0, 19), source.ConsumeIntInRange(0, 40)
        stream += encode(kind, source.ConsumeBytes(size), source.ConsumeUInt(8))
    limit = source.ConsumeIntInRange(0, 255)
    places = source.ConsumeBytes(source.ConsumeIntInRange(0, 12))
    stream += source.ConsumeBytes(source.remaining_bytes())
    oracles.check_decoding(stream, [len(stream) * each // 255 for each in places], limit)


def plain(data):
    oracles.check_plain_decoding(b"\1" + data)


def migrations(data):
    # No NUL, which is refused before a script is split.
    pieces = (chr(byte) if 0 < byte < 128 else WORDS[byte % len(WORDS)] for byte in data)
    oracles.check_splitting("".join(pieces))


atheris.Setup(
    sys.argv[1:], {"frames": frames, "plain": plain, "migrations": migrations}[sys.argv[1]]
)
atheris.Fuzz()
