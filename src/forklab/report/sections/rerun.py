"""The resolved study and its pins, so that the page alone says how to make its results again."""

import json

from forklab.report.blocks import Paragraph, Section, Transcript, Transcripts, section
from forklab.stats.records import Records
from forklab.stats.results import Results
from forklab.store.outputs import PINS_FILE, STUDY_FILE
from forklab.wording import some


def rerun(records: Records, results: Results) -> Section | None:
    study = records.design.study
    if study is None:
        return None
    note = (
        "`forklab run FOLDER --out NEW` checks the inputs of this report's folder and runs the study again. "
        "`forklab diff FOLDER NEW` then compares the results."
    )
    if study.hidden:
        note += f" Secrets were removed from {some(study.hidden)}, so give those settings again with `--set`."
    settings = Transcript("Every setting, with the defaults written in.", study.resolved, ())
    pins = Transcript("Each Hub commit, and each file's SHA-256.", json.dumps(study.pins(), indent=2), ())
    files = Transcripts(STUDY_FILE, [settings], is_file=True), Transcripts(PINS_FILE, [pins], is_file=True)
    return section("Run it again", Paragraph(note), *files)
