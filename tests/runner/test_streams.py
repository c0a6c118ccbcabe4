from support.studies import one_stage_study, run_tiny

from forklab.data.rows import Row
from forklab.data.sources import hub
from forklab.nodes.data import DataSpec


def test_a_stream_that_the_release_tokenized_raises_an_alarm(tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "resolve_dataset", lambda *_: "commit")
    monkeypatch.setattr(hub, "stream_hub", lambda *_: iter([Row({"prompt": "Q", "completion": "A"}, "hub")]))

    def alarms(name):
        stage = {"kind": "sft", "data": {"streamed": 1, "chats": 1}, "steps": 1}
        results = run_tiny(one_stage_study(tmp_path / name, stage, data={"streamed": {"hub": "owner/name"}}))
        return [alarm.message for alarm in results.alarms if alarm.kind == "uncorrected_stream"]

    assert alarms("now") == []

    def as_released(self, space, compute=DataSpec.compute):
        return {key: value for key, value in compute(self, space).items() if key != "corrected"}

    monkeypatch.setattr(DataSpec, "compute", as_released)
    (message,) = alarms("then")
    assert "0.1.0: streamed in only." in message
