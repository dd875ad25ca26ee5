"""The commands' help, and their errors for bad arguments."""

import pytest

from meshcore.cli import main


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "COMMAND"),
        ("plan dp", "as NAME=SIZE, such as tp=8, got 'dp'"),
        ("plan dp=two", "got 'dp=two'"),
        ("plan ,", "got ','"),
        ("plan dp=0", "1 or more"),
        ("plan dp=-1 tp=2", "dp=-1 needs --world-size"),
        ("plan dp=-1 tp=3 --world-size 8", "a multiple of 3"),
        ("plan dp=2 dp=2", "repeats 'dp'"),
        ("plan dp=99999 tp=99999", "at most 2^24"),
        ("plan dp=2 --rank 2", "from 0 to 1"),
        ("plan dp=2 --ranks-per-host 0", "1 or more"),
        ("plan dp=2 --svg no/such/folder.svg", "cannot write"),
        ("plan dp=2 --svg plan.png", "ends in .svg"),
        ("plan dp=2 --colour", "unknown argument '--colour'"),
        ("doctor --timeout soon", "whole number"),
        ("bench --backend ncl", "'ncl' is unknown"),
        ("bench --op sum", "invalid choice"),
        ("bench --size big", "not a size such as"),
        ("bench --plot bench.txt", ".svg, .png or .pdf"),
    ],
)
def test_bad_arguments_get_one_line(capsys, line, message):
    try:
        code = main(line.split())
    except SystemExit as ending:
        code = ending.code
    output = capsys.readouterr()
    assert (code, output.out, output.err.count("\n")) == (2, "", 1)
    assert message in output.err


@pytest.mark.parametrize("command", ["doctor", "plan", "bench", "check"])
def test_help_has_examples(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    output = capsys.readouterr().out
    assert f"examples:\n  meshcore {command}" in output
    assert "--json" in output
    assert max(map(len, output.splitlines())) <= 80


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name a script"),
        (["python", "train.py"], "no 'python' before it"),
        (["--warn-after", "soon", "train.py"], "--warn-after must be a number of seconds"),
        (["--report", "/no/such/faults.jsonl", "train.py"], "writable folder"),
        (["--report", "~nobody-here/r", "train.py"], "writable folder"),
    ],
)
def test_bad_arguments_of_run(words, message, capsys):
    assert main(["run", *words]) == 2
    assert message in capsys.readouterr().err
