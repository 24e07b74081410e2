import pytest

from glowplug_agent.api.text import sanitise


@pytest.mark.parametrize(
    ("text", "options", "wanted"),
    [
        ("plain é", {}, "plain é"),
        (" a\r\n\tb\x9b\u202ec\ud800 ", {}, "a b c"),
        ("a\nERROR\x1b", {"escape": True}, "a\\nERROR\\x1b"),
        ("é" * 5, {"max_bytes": 10}, "é" * 5),
        ("é" * 6, {"max_bytes": 10}, "ééé..."),
    ],
)
def test_any_text_becomes_one_printable_line(text, options, wanted):
    assert sanitise(text, **options) == wanted
