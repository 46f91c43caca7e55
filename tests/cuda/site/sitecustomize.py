"""With this folder on PYTHONPATH, every Python process that starts has the simulated device."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3]))

from tests.cuda import simulator

simulator.install()
