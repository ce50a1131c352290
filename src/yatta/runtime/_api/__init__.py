"""The ways to make a call from a coroutine.

caller.py   the call methods, which `Runtime` inherits
options.py  `options()`, and the views that it returns
stream.py   the iterator of `stream`, and map.py that of `map`; reader.py is their base
chunks.py   packs a map's items into chunks

`_blocking` shares options.py, chunks.py, map_state.py and stream_state.py, none of which waits.
"""
