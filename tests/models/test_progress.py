import sys

from torchchat.models.progress import track


def test_no_bar_without_a_terminal(capsys):
    assert list(track(range(3), "Loading")) == [0, 1, 2]
    assert capsys.readouterr() == ("", "")


def test_the_bar_goes_to_stderr_and_leaves_stdout_alone(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    for item in track(iter("ab"), "Loading", total=2):
        print(item)
    out, err = capsys.readouterr()
    assert out == "a\nb\n"
    assert "Loading" in err
