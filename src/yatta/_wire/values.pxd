from yatta._wire.plain cimport decode_plain, encode_plain, encode_plain_call, is_plain

cpdef pack(value, max_bytes, fallback=*)
cpdef pack_call(args, kwargs, max_bytes)
cpdef unpack(packed, load=*)
