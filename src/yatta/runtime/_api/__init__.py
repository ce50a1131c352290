"""Step 1 of a call: the objects that a program holds.

`runtime` has `Runtime` and `create_runtime`, and `caller` the call methods that it inherits.
`stream` and `map` are the two iterators, which share `reader`; `chunked_map` extends `map`.
All of them drive `_control`. `options` and `chunks` also serve `_blocking`.
"""
