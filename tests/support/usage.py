import gc
import sys

import psutil


def usage(*shared):
    """Of this process: blocks of memory, resident bytes, and references to what calls share."""
    gc.collect()
    references = sum(map(sys.getrefcount, (None, True, (), *shared)))
    return sys.getallocatedblocks(), psutil.Process().memory_info().rss, references
