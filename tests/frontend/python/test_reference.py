from docs import reference
from dynvm import lang


def test_the_reference_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "run `make docs`"


def test_every_public_name_is_described():
    assert [name for name in lang.__all__ if not getattr(lang, name).__doc__] == []
