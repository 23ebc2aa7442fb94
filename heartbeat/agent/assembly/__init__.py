"""Makes one observation of each worker out of what the sources see of its processes.

These steps know how sources and launchers name things, so they come before the core and judge nothing. The poller
applies them in order: pools.py, merging.py with reruns.py, and found.py. Each can say which incarnation of its result
an observation went into, so that the poller can find the sources of a worker.
"""
