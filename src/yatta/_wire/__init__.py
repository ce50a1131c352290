"""The wire format: what a host and its workers send to each other, and how it is encoded.

frames.py          the kinds of frame
framing.pyx        turns frames into bytes and back
ring.pyx           carries those bytes in shared memory, and counts claims; ring.h has the protocol
specs.py           what frames carry to a worker: its settings, its mounts and its task requests
plain.pyx          encodes numbers, text, lists and the like, which need no pickle
values.py          packs arguments and results, and builds the error when that fails
pickling.py        pickle itself, guarded against descriptors and against imports on the loop
arrays.py          pickles NumPy's arrays and PyTorch's tensors
by_value.py        pickles what has no importable name, through cloudpickle
enums.py           copies an enumeration with its members' state
lazy_annotations.py  computes the annotations of a copy, from Python 3.14
worker_state.py    keeps what an initializer has set, for the functions that cross by value
script_names.py    works out which of the script's functions and classes a worker can import
segments.py        `Shared`, and the memory behind it, which crosses to each worker once
shared_buffers.py  passes large values in an anonymous file instead of through a ring
spare_files.py     keeps those files for reuse, for a few seconds
semaphores.py      passes a `multiprocessing` lock that only a fork could inherit
chunks.py          carries the outcomes of a chunk or a batch, so that each call can fail alone
exceptions.py      carries a handler's exception to its caller
stand_ins.py       builds a RemoteError with the bases of an exception that cannot be rebuilt
tracebacks.py      carries a traceback's frames, and rebuilds them as a real traceback
stacks.py          writes a running task's stack as text
handlers.py        says which functions of a module are its handlers
json_values.py     the JSON of a job's arguments and result; annotations.py rebuilds classes from it
job_policy.py      the options that a handler gives for its own jobs
records.py         carries log records to the host, and the host's log levels to workers

Host and workers both import this package, so it may import nothing of Yatta's but the leaf
modules, such as `_errors`.
"""
