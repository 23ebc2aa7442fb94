"""Private: what the source of a Python program says about the line at which one of its threads was found.

`lines.py` is the entry. It asks `loops.py` what the loop around the line does, and `objects.py` which code acts on
which event, queue or flag. The source is only parsed, and never run. `allowance.py` limits the time that this takes.
"""
