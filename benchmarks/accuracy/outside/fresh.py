"""Programs that were written after the code was done. They are scored in a table of their own.

Once the code has been mended on them, they move to faults.py and healthy.py.
"""

from benchmarks.accuracy.outside.case import Program

FRESH: list[Program] = []
