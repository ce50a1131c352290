"""Encodes plain values several times as fast as pickle, and decodes them without running any code.

A plain value is made of exactly `None`, `bool`, `int` of up to 64 bits, `float`, `str`, `bytes`,
`list`, `tuple`, and `dict` with keys that are not containers. Shared references and cycles are
kept. Any other value, or one that is large or deep, is left to pickle as a whole.

The encoding is MARK and then the value. A value is a tag, and then a number, or a length and the
contents. A tag with SHARED set adds its value to a list, and a REFERENCE is an index into that.
"""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_Clear
from cpython.object cimport PyObject
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int8_t, int64_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy


cdef extern from "Python.h":
    # The encoder borrows every reference, so that a count above 1 shows a value that may be shared.
    Py_ssize_t Py_REFCNT(PyObject *value)
    Py_ssize_t Py_SIZE(PyObject *value)
    PyObject *Py_None
    PyObject *Py_True
    bint PyBool_Check(PyObject *value)
    bint PyBytes_CheckExact(PyObject *value)
    bint PyDict_CheckExact(PyObject *value)
    bint PyFloat_CheckExact(PyObject *value)
    bint PyList_CheckExact(PyObject *value)
    bint PyLong_CheckExact(PyObject *value)
    bint PyTuple_CheckExact(PyObject *value)
    bint PyUnicode_CheckExact(PyObject *value)
    char *bytes_data "PyBytes_AS_STRING"(PyObject *value)
    Py_ssize_t PyDict_GET_SIZE(PyObject *value)
    bint PyDict_Next(PyObject *value, Py_ssize_t *position, PyObject **key, PyObject **item)
    double PyFloat_AS_DOUBLE(PyObject *value)
    long long PyLong_AsLongLongAndOverflow(PyObject *value, int *overflow)
    PyObject **PySequence_Fast_ITEMS(PyObject *value)
    const char *PyUnicode_AsUTF8AndSize(PyObject *value, Py_ssize_t *size)
    Py_ssize_t PyUnicode_GET_LENGTH(PyObject *value)


cdef enum:
    MARK = 1  # no pickle starts with it, and no shared buffer
    MAX_BYTES = 1 << 17
    MAX_DEPTH = 48
    MEMO_BITS = 12
    MEMO_SLOTS = 1 << MEMO_BITS
    LONG_LENGTH = 255  # in place of a length that does not fit in a byte, and follows in four
    MAX_PREFIX_BYTES = 9  # a tag, with a number or a length

cdef enum Tag:
    NONE, TRUE, FALSE, INT8, INT64, FLOAT, REFERENCE, STR, BYTES, LIST, TUPLE, DICT
    SHARED = 0x80


cdef struct Memo:
    PyObject *value
    uint64_t encoding  # the slot is empty unless this is the current one's number
    uint32_t index
    bint is_unfinished


cdef struct Output:
    uint8_t *next
    uint8_t *end
    uint32_t shared


# One set of these is enough, since encoding runs no Python code and never gives up the GIL.
cdef uint8_t[MAX_BYTES + MAX_PREFIX_BYTES] _scratch
cdef Memo[MEMO_SLOTS] _memos
cdef uint64_t _encoding = 0


cpdef bytes encode_plain(object value, Py_ssize_t max_bytes):
    """The value's encoding, or None if it is not plain or would pass `max_bytes`."""
    cdef Output out = _begin(max_bytes)
    return _end(&out) if _put(&out, <PyObject *>value, 0) else None


cpdef bytes encode_plain_call(tuple args, dict kwargs, Py_ssize_t max_bytes):
    """The same for `(args, kwargs)`, without making that tuple."""
    cdef Output out = _begin(max_bytes)
    _put_length(&out, TUPLE, 2)
    if not _put_contents(&out, <PyObject *>args, 0, 1):
        return None
    return _end(&out) if _put_contents(&out, <PyObject *>kwargs, 0, 1) else None


cdef inline Output _begin(Py_ssize_t max_bytes) noexcept:
    global _encoding
    cdef uint8_t *start = _scratch
    start[0] = MARK
    _encoding += 1
    return Output(start + 1, start + min(max_bytes, <Py_ssize_t>MAX_BYTES), 0)


cdef inline bytes _end(Output *out):
    cdef uint8_t *start = _scratch
    if out.next > out.end:
        return None
    return PyBytes_FromStringAndSize(<char *>start, out.next - start)


cdef bint _put(Output *out, PyObject *value, int depth) noexcept:
    cdef int overflow
    cdef int64_t whole
    cdef double real
    if out.next > out.end:
        return False
    if PyLong_CheckExact(value):
        whole = PyLong_AsLongLongAndOverflow(value, &overflow)
        if whole == <int8_t>whole:
            out.next[0], out.next[1] = INT8, <uint8_t>whole
            out.next += 2
        else:
            _put_number(out, INT64, &whole)
        return not overflow
    if PyFloat_CheckExact(value):
        real = PyFloat_AS_DOUBLE(value)
        _put_number(out, FLOAT, &real)
        return True
    if value == Py_None or PyBool_Check(value):
        out.next[0] = NONE if value == Py_None else TRUE if value == Py_True else FALSE
        out.next += 1
        return True
    if Py_REFCNT(value) == 1 and depth:  # the caller may only have borrowed the outermost
        return _put_contents(out, value, 0, depth)
    return _put_shared(out, value, depth)


cdef bint _put_shared(Output *out, PyObject *value, int depth) noexcept:
    cdef size_t slot = (<uint64_t><uintptr_t>value * 0x9E3779B97F4A7C15ULL) >> (64 - MEMO_BITS)
    while _memos[slot].encoding == _encoding and _memos[slot].value != value:
        slot = (slot + 1) & (MEMO_SLOTS - 1)
    cdef Memo *memo = &_memos[slot]
    if memo.encoding == _encoding:
        _put_length(out, REFERENCE, memo.index)
        return not memo.is_unfinished
    if out.shared == MEMO_SLOTS // 2:
        return False
    # A tuple cannot be referred to until it is whole, so one that contains itself is not plain.
    memo[0] = Memo(value, _encoding, out.shared, PyTuple_CheckExact(value))
    out.shared += 1
    if not _put_contents(out, value, SHARED, depth):
        return False
    memo.is_unfinished = False
    return True


cdef bint _put_contents(Output *out, PyObject *value, uint8_t flag, int depth) noexcept:
    cdef Py_ssize_t size, position = 0
    cdef const char *text
    cdef PyObject *key
    cdef PyObject *item
    if PyUnicode_CheckExact(value):
        if PyUnicode_GET_LENGTH(value) > out.end - out.next:
            return False
        text = PyUnicode_AsUTF8AndSize(value, &size)
        if text == NULL:  # it has a lone surrogate
            PyErr_Clear()
            return False
        return _put_bytes(out, STR | flag, text, size)
    if PyBytes_CheckExact(value):
        return _put_bytes(out, BYTES | flag, bytes_data(value), Py_SIZE(value))
    if depth == MAX_DEPTH or not _is_container(value):
        return False
    size = PyDict_GET_SIZE(value) if PyDict_CheckExact(value) else Py_SIZE(value)
    if size > out.end - out.next:
        return False
    if PyDict_CheckExact(value):
        _put_length(out, DICT | flag, size)
        while PyDict_Next(value, &position, &key, &item):
            if _is_container(key) or not (_put(out, key, depth + 1) and _put(out, item, depth + 1)):
                return False
    else:
        _put_length(out, (LIST if PyList_CheckExact(value) else TUPLE) | flag, size)
        for position in range(size):
            if not _put(out, PySequence_Fast_ITEMS(value)[position], depth + 1):
                return False
    return True


cdef inline bint _is_container(PyObject *value) noexcept:
    return PyTuple_CheckExact(value) or PyList_CheckExact(value) or PyDict_CheckExact(value)


cdef inline bint _put_bytes(Output *out, uint8_t tag, const char *data, Py_ssize_t size) noexcept:
    _put_length(out, tag, size)
    if size > out.end - out.next:
        return False
    memcpy(out.next, data, size)
    out.next += size
    return True


cdef inline void _put_number(Output *out, uint8_t tag, const void *number) noexcept:
    out.next[0] = tag
    memcpy(out.next + 1, number, 8)
    out.next += 9


cdef inline void _put_length(Output *out, uint8_t tag, uint32_t length) noexcept:
    out.next[0], out.next[1] = tag, min(length, <uint32_t>LONG_LENGTH)
    out.next += 2
    if length >= LONG_LENGTH:
        memcpy(out.next, &length, 4)
        out.next += 4


cdef struct Input:
    const uint8_t *next
    const uint8_t *end


cdef object _UNFINISHED = object()


cpdef bint is_plain(object packed) noexcept:
    """Whether `encode_plain` made this. Even an empty `bytes` has a first byte, which is 0."""
    return type(packed) is bytes and PyBytes_AS_STRING(packed)[0] == MARK


cpdef object decode_plain(bytes data):
    """Raises `ValueError` if the data is malformed, in whatever way."""
    cdef const uint8_t *start = <const uint8_t *>PyBytes_AS_STRING(data)
    cdef Input source = Input(start, start + len(data))
    if _take(&source, 1)[0] == MARK:
        # Like every `bytes`, the data ends in a 0, so it is safe to look one byte ahead.
        value = _get(&source, None if source.next[0] < REFERENCE else [], 0)
        if source.next == source.end:
            return value
    raise _malformed()


cdef object _get(Input *source, list shared, int depth):
    cdef int64_t whole
    cdef double real
    cdef uint8_t tag = _take(source, 1)[0]
    if tag == INT8:
        return <int8_t>_take(source, 1)[0]
    if tag == INT64:
        memcpy(&whole, _take(source, 8), 8)
        return whole
    if tag == FLOAT:
        memcpy(&real, _take(source, 8), 8)
        return real
    if tag == NONE:
        return None
    if tag == TRUE or tag == FALSE:
        return tag == TRUE

    cdef uint32_t length = _take(source, 1)[0]
    if length == LONG_LENGTH:
        memcpy(&length, _take(source, 4), 4)
    if tag != REFERENCE:
        return _get_contents(source, shared, depth, tag, length)
    if length >= len(shared) or shared[length] is _UNFINISHED:
        raise _malformed()
    return shared[length]


cdef object _get_contents(Input *source, list shared, int depth, uint8_t tag, Py_ssize_t length):
    cdef Py_ssize_t index = len(shared), position
    cdef bint is_shared = tag & SHARED
    tag &= ~SHARED
    if tag == STR:
        value = PyUnicode_DecodeUTF8(<const char *>_take(source, length), length, NULL)
    elif tag == BYTES:
        value = PyBytes_FromStringAndSize(<const char *>_take(source, length), length)
    elif not LIST <= tag <= DICT or depth == MAX_DEPTH or length > source.end - source.next:
        raise _malformed()
    else:
        # No slot is ever empty, since another thread may reach the value through `gc`.
        value = {} if tag == DICT else [None] * length
    if is_shared:
        shared.append(_UNFINISHED if tag == TUPLE else value)

    if tag == DICT:
        for _ in range(length):
            key = _get(source, shared, depth + 1)
            if _is_container(<PyObject *>key):  # to hash one could take exponential time
                raise _malformed()
            (<dict>value)[key] = _get(source, shared, depth + 1)
    elif tag == LIST or tag == TUPLE:
        for position in range(length):
            (<list>value)[position] = _get(source, shared, depth + 1)
        if tag == TUPLE:
            value = tuple(<list>value)
        if is_shared:
            shared[index] = value
    return value


cdef inline const uint8_t *_take(Input *source, Py_ssize_t count) except NULL:
    if count > source.end - source.next:
        raise _malformed()
    source.next += count
    return source.next - count


cdef object _malformed():
    return ValueError("its encoding is malformed")
