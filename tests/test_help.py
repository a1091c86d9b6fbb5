from importlib.metadata import version

from trained import medreport


def test_help_has_whole_sentences_and_says_how_to_train():
    shown = medreport("--help")
    assert "..." not in shown.partition("Commands:")[2]
    assert "medreport train baseline" in " ".join(shown.split())
    assert medreport("--version") == f"medreport {version('medreport')}\n"
