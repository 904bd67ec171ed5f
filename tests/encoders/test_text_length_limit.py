"""The maximum length of one text."""

import pytest

import costheta as ct


@pytest.mark.parametrize("task", [ct.vectorize, ct.dedupe, ct.cluster])
def test_text_task_identifies_text_over_length_limit(task, monkeypatch):
    monkeypatch.setattr("costheta.encoders.text.tokenization.MAX_TEXT_LENGTH", 1000)
    task(["a b " * 250, "tea " * 200])
    with pytest.raises(ValueError, match=r"starts 'tea tea.*1,00\d characters.*Split it"):
        task(["pot", "tea " * 251])
