"""What a fit returns."""

from __future__ import annotations

from typing import Any

from bbvi.results.fitted import Fitted, check_store_data


class Posterior(Fitted):
    """Draws, summaries, predictions and the verdict on them."""

    def to_arviz(self, store_data: bool | None = None) -> Any:
        """The content of ``posterior.nc``: an `InferenceData` under ArviZ 0.x, and else a `DataTree`.

        Args:
            store_data: whether it holds the observed values. The default is the fit's, and that keeps only
                a single observed column.
        """
        from bbvi.results.export import tree

        return tree.for_arviz(tree.restored(self, check_store_data(store_data)))

    def _repr_html_(self) -> str:
        from bbvi.results.report import page

        return page.card(self._headline, self, self._summary)
