"""How much does importing lightning_bounds add to importing Lightning?"""

import statistics
import subprocess
import sys

from common.options import Count, Run, main

_TIMED_IMPORTS = """
from time import process_time
start = process_time()
import lightning
middle = process_time()
import lightning_bounds
print(middle - start, process_time() - middle)
"""


def benchmark(run: Run, repeats: Count = 7) -> None:
    """What to time.

    Args:
        repeats: Fresh interpreters, each of which imports Lightning and then the package.
    """
    command = [sys.executable, "-c", _TIMED_IMPORTS]
    times = [list(map(float, subprocess.check_output(command).split())) for _ in run.track(range(repeats), "Importing")]
    percents = [100 * own / lightning for lightning, own in times]
    row = {"Lightning (s)": statistics.median(lightning for lightning, _ in times)}
    run.report("import", [{**row, "added, median (%)": statistics.median(percents), "largest (%)": max(percents)}])


if __name__ == "__main__":
    main(benchmark)
