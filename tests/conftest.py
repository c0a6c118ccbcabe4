import os
from pathlib import Path

import pytest

# Tests run side by side, and tiny models are fastest on one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def shared_data():
    """A folder of public data files that the repository may not redistribute."""
    folder = Path(os.environ.get("FORKLAB_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public data files are absent; set FORKLAB_TEST_DATA to their folder")
    return folder
