"""torchrun, which imports the script's modules once and forks the ranks: `fork_ranks.py [OPTIONS] SCRIPT`.

Importing a framework takes 5 to 8 s of CPU in each rank, which is most of what a short job costs.
"""

import importlib
import sys
from pathlib import Path

from torch.distributed.run import main

importlib.import_module("torch._dynamo")  # The first optimizer would import it.
importlib.import_module(Path(sys.argv[-1]).stem)
main(["--start-method=fork", "--run-path", *sys.argv[1:]])
