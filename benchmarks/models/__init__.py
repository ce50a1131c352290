"""Serves one model over HTTP on loopback, from Yatta, mosec and LitServe.

rows.py     what is measured
load.py     the clients
servers.py  starts a server, and kills it afterwards
model.py    the model, which `on_yatta.py`, `on_mosec.py` and `on_litserve.py` each serve
"""
