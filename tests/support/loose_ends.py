"""Handlers that leave something for their worker's exit to finish."""
# ruff: noqa: SIM115

import atexit
import gzip
import logging.handlers
import tempfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

kept = []


def leave_everything(folder):
    def after_main(name):
        threading.main_thread().join()
        (folder / name).write_text("saved")

    def slowly(name):
        time.sleep(0.05)
        (folder / name).write_text("saved")

    threading.Thread(target=after_main, args=["thread"]).start()
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    pool = ThreadPoolExecutor(1)
    pool.submit(slowly, "pool")
    text, packed = (folder / "text").open("w"), gzip.open(folder / "gzip", "wt")
    archive = zipfile.ZipFile(folder / "zip", "w")
    member = archive.open("member", "w")
    text.write("sav")
    atexit.register(text.write, "ed")
    packed.write("saved")
    member.write(b"saved")
    log = logging.handlers.MemoryHandler(10, target=logging.FileHandler(folder / "log"))
    log.target.terminator = ""
    log.handle(logging.makeLogRecord({"msg": "saved", "levelno": logging.INFO}))
    scratch = tempfile.TemporaryDirectory(dir=folder), tempfile.NamedTemporaryFile(dir=folder)
    kept.extend((pool, text, packed, archive, member, log, scratch))


def leave_an_endless_thread(file):
    threading.Thread(target=threading.Event().wait, name="endless").start()
    kept.append(file.open("w"))
    atexit.register(kept[-1].write, "saved")
