"""A figure that a notebook shows. Importing this module imports Matplotlib."""

import io

from matplotlib.figure import Figure


class ShownFigure(Figure):
    """A Matplotlib figure that a notebook shows as a cell's value, whether or not pyplot has been set up."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue(), {"width": round(100 * self.get_figwidth())}
