cimport cython

cdef frozenset SCALARS


@cython.final
cdef class ChunkPacker:
    cdef readonly object is_auto, filling
    cdef object _size, _max_payload_bytes, _max_bytes

    @cython.locals(entries=list)
    cpdef add(self, items)
