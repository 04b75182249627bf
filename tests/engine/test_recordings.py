"""Which kinds of step get a recording."""

from types import SimpleNamespace

from model_patches.engine.steady import recordings


def test_rare_kinds_leave_room_and_the_log_says_when_there_is_none(monkeypatch):
    recorder, said = SimpleNamespace(record=lambda work: [work]), []
    monkeypatch.setattr(recordings.graphs, "Recorder", lambda: recorder)
    monkeypatch.setattr(recordings, "_MOST_KINDS", 2)
    monkeypatch.setattr(recordings, "say_not_recorded", lambda _, reason: said.append(reason))
    steps = recordings.Recordings("step")

    def played(kind, count):
        return [steps.play(kind, lambda kept: kept.update(kind=kind)) for _ in range(count)]

    assert not any(any(played(rare, 2)) for rare in range(5))
    for kind in "ab":
        assert played(kind, 4) == [None, None, {"kind": kind}, {"kind": kind}]
    assert not said and not any(played("c", 4))
    assert said == ["2 other kinds are recorded"]
