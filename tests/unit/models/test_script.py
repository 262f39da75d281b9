import pytest

from toolcell.models.script import ScriptedModel, fill
from toolcell_proto.errors import UsageError

RESULTS = ["42", '{"city": "Oslo", "days": [{"high": 3}]}', "{{prompt}}"]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ({"a": ["{{results[0]}}", 1]}, {"a": [42, 1]}),
        ("{{ results[1].city }}: {{results[-2].days.0.high}}", "Oslo: 3"),
        ("{{prompt}}", "7"),
        ("It said {{result}}", "It said {{prompt}}"),
        ("print(f'{{x}}')", "print(f'{{x}}')"),
    ],
)
def test_placeholders_quote_the_conversation_once(template, expected):
    assert fill(template, "7", RESULTS) == expected


@pytest.mark.parametrize(
    ("template", "words"), [("{{results[3]}}", "has 3 results"), ("{{results[0].x}}", "is 42")]
)
def test_quoting_what_is_not_there_says_what_is(template, words):
    with pytest.raises(UsageError, match=words):
        fill(template, "", RESULTS)


@pytest.mark.parametrize("steps", [(), ({"tool": "x"},), (("tool", {"a": object()}),)])
def test_a_bad_script_is_refused_where_it_is_written(steps):
    with pytest.raises(UsageError):
        ScriptedModel(*steps)
