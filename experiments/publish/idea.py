"""The figure of the page on ideas: a step, and what each method leaves of it."""

from matplotlib.figure import Figure

_STEP = (0.9, 0.7)
_KEPT = {"No plugin: the whole step": 1.0, "GPM and DGP: projected": 0.0, "Soft DGP: slowed": 0.2}


def draw_idea() -> Figure:
    figure = Figure((9, 2.7), layout="constrained")
    for panel, (title, kept) in zip(figure.subplots(1, 3), _KEPT.items(), strict=True):
        panel.axhspan(-0.06, 0.06, color="tab:orange", alpha=0.35)
        panel.text(0.5, -0.19, "what old tasks depend on", ha="center", color="saddlebrown")
        panel.text(0.93, 0.72, "the new task's\nstep", color="gray", size=9)
        for end, colour in [(_STEP, "lightgray"), ((kept * _STEP[0], _STEP[1]), "black")]:
            panel.annotate("", end, (0, 0), arrowprops={"color": colour, "width": 1.5})
        panel.set(title=title, xlim=(-0.4, 1.4), ylim=(-0.25, 0.95))
        panel.set_axis_off()
    return figure
