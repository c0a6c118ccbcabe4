"""Feeding the study's trackers while it runs. A tracker that fails is dropped with a warning."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from forklab.planning.plan import Plan
from forklab.redaction import redact
from forklab.study.load import Study

if TYPE_CHECKING:
    from forklab.runner.trackers import Tracker

_SECONDS_BETWEEN_COPIES = 5.0


def open_trackers(study: Study, out: Path, console: Console) -> list[Tracker]:
    """Raises `InputError` if a tracker that the study asks for lacks its package or its login."""
    if not (study.file.tensorboard or study.file.wandb):
        return []
    # This import brings in pandas and scipy, which a study without a tracker need not wait for.
    from forklab.runner.trackers import TensorBoard, WeightsAndBiases

    trackers: list[Tracker] = [TensorBoard(out.absolute() / "tensorboard")] if study.file.tensorboard else []
    return [*trackers, WeightsAndBiases(out.absolute(), console)] if study.file.wandb else trackers


@contextmanager
def tracking(trackers: list[Tracker], plan: Plan) -> Iterator[None]:
    """Sends what the store holds of the plan, and what it gains. A tracker that fails leaves the list."""
    if not trackers:
        yield
        return
    from forklab.runner.trackers import Feed

    feed, ended = Feed(plan), threading.Event()

    def drop(tracker: Tracker, error: Exception) -> None:
        logging.getLogger(__name__).warning(
            "%s failed (%s: %s). The study goes on without it; run it again to send the rest.",
            *(tracker.name, type(error).__name__, redact(str(error))),
        )
        trackers.remove(tracker)
        tracker.stop()

    def each(action: Callable[[Tracker], None]) -> None:
        for tracker in list(trackers):
            try:
                action(tracker)
            except Exception as error:  # Whatever went wrong, it must not cost the study.
                drop(tracker, error)

    def send(last: bool) -> None:
        try:
            scores = feed.new_scores(last) if trackers else []
        except Exception as error:
            for tracker in list(trackers):
                drop(tracker, error)
        else:
            each(lambda tracker: tracker.send(scores, last))

    def follow() -> None:
        while not ended.wait(_SECONDS_BETWEEN_COPIES):
            send(last=False)

    each(lambda tracker: tracker.start(feed))
    follower = threading.Thread(target=follow, daemon=True)
    follower.start()
    try:
        yield
    finally:
        ended.set()
        follower.join()
        send(last=True)
