"""Time and memory to read a million-row result table, imports included: python benchmarks/tables.py"""

import resource
import sys
import tempfile
import time
from pathlib import Path

from forklab.data.readers.tables import number_column, read_table
from forklab.stats.records import ITEM_COLUMNS

ROWS = 1_000_000

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "items.csv"
    with path.open("w") as file:
        file.write("arm,seed,stage,eval,metric,item,value\n")
        file.writelines(f"arm{n % 5},{n % 3},sft,web,loss,item-{n // 15},{n / 7:.6f}\n" for n in range(ROWS))
    start = time.process_time()
    values = number_column(read_table(path, ITEM_COLUMNS), "value")
    seconds = time.process_time() - start
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
print(f"{len(values):,} rows of 7 columns: {seconds:.1f} CPU s, {peak:.0f} MB at the peak")
