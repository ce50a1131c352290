cpdef bytes encode_plain(object value, Py_ssize_t max_bytes)
cpdef bytes encode_plain_call(tuple args, dict kwargs, Py_ssize_t max_bytes)
cpdef bint is_plain(object packed) noexcept
cpdef object decode_plain(bytes data)
