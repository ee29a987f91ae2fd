"""Messages and callbacks."""

import sys

import numpy as np
import pytest

from tests.models.problems import build


@pytest.mark.parametrize("name", ["lbfgsb", "minibatch"])
def test_a_log_gets_plain_lines(name, capsys):
    model = build("gplvm")
    model.optimize(name, max_iters=2)
    assert capsys.readouterr().out == ""
    run = model.optimize(name, max_iters=5, messages=True)
    text = capsys.readouterr().out
    *_, last, status = text.splitlines()
    assert "\r" not in text
    assert "inf" not in text
    assert float(last.split()[-1]) == pytest.approx(model.log_likelihood())
    assert status == run.status == "Maximum number of iterations reached"


@pytest.mark.parametrize(("name", "unit"), [("lbfgsb", "iterations"), ("minibatch", "passes")])
def test_a_terminal_gets_a_bar(name, unit, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    model = build("gplvm")
    model.optimize(name, max_iters=5, messages=True)
    bar = capsys.readouterr().out.split("\r")[-1]
    assert "100%" in bar
    assert f"5/5 {unit}" in bar
    assert f"bound {model.log_likelihood():.7g}" in bar


@pytest.mark.parametrize("name", ["lbfgsb", "minibatch", "scg", "org-bfgs", "tnc"])
def test_a_callback_sees_each_iteration_and_can_end_the_fit(name):
    model, seen = build("regression", seed=0), []

    def watch(progress):
        assert progress.model is model
        assert progress.bound == model.log_likelihood()
        seen.append(progress)
        return progress.iteration == 4

    run = model.optimize(name, callback=watch)
    assert [each.iteration for each in seen] == [1, 2, 3, 4]
    assert np.all(np.diff([each.seconds for each in seen]) > 0)
    assert run.status == "Stopped by the callback"
    assert -run.f_opt == model.log_likelihood() == max(each.bound for each in seen)


@pytest.mark.parametrize("name", ["lbfgsb", "minibatch"])
def test_a_callbacks_error_is_not_taken_for_a_failed_step(name):
    def slip(_):
        raise ValueError("a slip")

    model = build("gplvm", seed=0)
    first = model.log_likelihood()
    with pytest.raises(ValueError, match="a slip"):
        model.optimize(name, callback=slip)
    assert model.log_likelihood() > first
