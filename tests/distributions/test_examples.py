"""Each distribution's docstring has an example, and it runs."""

import doctest

import pytest
import torch

from bbvi import distributions


@pytest.mark.parametrize("name", distributions.__all__)
def test_the_example_gives_what_it_shows(name):
    names = {**vars(distributions), "torch": torch}
    example = doctest.DocTestParser().get_doctest(
        getattr(distributions, name).__doc__, names, name, None, None
    )
    result = doctest.DocTestRunner().run(example)
    assert result.attempted
    assert not result.failed
