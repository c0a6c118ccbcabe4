import os
from pathlib import Path
from unittest import mock

import pytest

# Tests run side by side, and tiny models are fastest on one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Compiled code would otherwise go to the cache in the home folder.
os.environ.setdefault(
    "TORCHINDUCTOR_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "inductor")
)


@pytest.fixture(scope="session")
def shared_data():
    """A folder of public data files that the repository may not redistribute."""
    folder = Path(os.environ.get("FORKLAB_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the public data files are absent; set FORKLAB_TEST_DATA to their folder")
    return folder


@pytest.fixture(scope="module", autouse=True)
def unrendered_charts(request):
    """Rendering is most of a tiny study's time. Tests of other things draw each chart, and save a blank."""
    if request.path.parent.name in ("report", "release", "tests"):
        yield
        return

    def draw(chart, out):
        from matplotlib.figure import Figure

        chart.draw(Figure(chart.size), chart.data)
        for ending in ("svg", "pdf"):
            write_file(out / figure_path(chart, ending), b'<svg xmlns="http://www.w3.org/2000/svg"></svg>')

    from forklab.report.files import figure_path, write_file

    with mock.patch("forklab.report.output.write_chart", draw):
        yield
