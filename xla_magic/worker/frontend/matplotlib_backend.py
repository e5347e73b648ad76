"""The matplotlib backend of the ranks: plt.show() sends the figures to the notebook."""

from matplotlib.backends.backend_agg import FigureCanvasAgg as FigureCanvas

from xla_magic.worker.frontend.rich_output import show_figures

__all__ = ["FigureCanvas", "show"]


def show(*_: object, **__: object) -> None:
    show_figures()
