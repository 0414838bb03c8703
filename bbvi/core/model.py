"""A density, together with what it knows about its data and its results."""

from __future__ import annotations

from typing import Any, ClassVar

from bbvi.core.generative import GenerativeModel
from bbvi.core.presenter import Presenter
from bbvi.data.preprocessor import Preprocessor


class Model(GenerativeModel, Preprocessor, Presenter):
    """The base of the built-in models, and of the wrapper around a user's callable.

    ``cls(**arguments)`` then ``adopt(learned)`` then ``load_state_dict`` rebuilds a fitted model without
    its data.
    """

    open_priors: ClassVar[tuple[str, ...]] = ()  # arguments that, left at None, are a resumed run's own

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self.arguments = arguments  # plain values, but for the user's own code
        self.learned = {}
